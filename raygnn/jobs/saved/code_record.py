"""`code` in model.json: the hashes of the model's source files, of which `model/code/` holds copies."""

import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic import TypeAdapter

from raygnn.models.code.sources import Sources, hashes

if TYPE_CHECKING:
    from raygnn.models.code.running import RunningCode

CODE = "code"
_FILE_NAME = re.compile(r"([^/\\.\0]+/)*[^/\\.\0]+\.py")


@dataclass(frozen=True)
class CodeRecord:
    """What a run records of its model's code, so that the same code can be recognised later."""

    files: dict[str, str] = field(default_factory=dict)
    """The SHA-256 of each source file, by its path under `model/code/`."""
    withheld: list[str] = field(default_factory=list)
    """The files that were not copied: the script that started the job, if the model imports it."""
    bytecode: str | None = None
    """A digest of the user's functions in a module object, or in a class of a script or a notebook."""
    python: str | None = None
    """The version of Python that compiled that bytecode."""

    @classmethod
    def of(cls, code: "RunningCode", script: Path | None) -> "CodeRecord":
        from raygnn.models.code.running import python_version

        files = code.sources.values()
        withheld = [file.name for file in files if script and file.path and file.path.resolve() == script.resolve()]
        return cls(hashes(code.sources), withheld, code.digest, code.digest and python_version())

    @classmethod
    def from_json(cls, values: Any) -> "CodeRecord":
        """Parse a record. Raise a `ValueError` if it is malformed, or names a file outside `model/code/`."""
        record = TypeAdapter(cls).validate_python(values)
        if not all(map(_FILE_NAME.fullmatch, record.files)):
            raise ValueError("not the name of a source file")
        return record

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def copies(self, sources: Sources) -> dict[str, bytes]:
        """Return the files to write, by their paths under `model/`."""
        return {f"{CODE}/{file.name}": file.text for file in sources.values() if file.name not in self.withheld}

    def differences(self, sources: Sources) -> list[str]:
        """Return the names of the files that have changed, or that are only in `sources` or only in the record."""
        return sorted({name for name, _ in hashes(sources).items() ^ self.files.items()})
