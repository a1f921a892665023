"""`Finding`: one line of the output of `raygnn check`."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """The result of one check. A `note` tells of something that was not checked or is slow, and is no failure."""

    status: Literal["ok", "note", "FAIL"]
    subject: str
    text: str
    remedy: str | None = None

    @property
    def has_failed(self) -> bool:
        return self.status == "FAIL"

    def __str__(self) -> str:
        lines = f"{self.subject}: {self.text}".splitlines() + ([self.remedy] if self.remedy else [])
        return f"{self.status:<6}" + "\n      ".join(lines)
