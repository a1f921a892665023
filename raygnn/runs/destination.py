"""Where predictions are written."""

from dataclasses import dataclass

from raygnn.storage.folders import Location


@dataclass(frozen=True)
class Destination:
    folder: Location
    is_shared: bool = False
    """Whether other files there must stay. Otherwise the whole folder is replaced at once."""
