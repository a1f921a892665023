"""Where predictions are written."""

import re
from dataclasses import dataclass
from urllib.parse import quote

from raygnn.storage.folders import Location

EMBEDDINGS = "_embeddings"  # Readers of Parquet pass over such a name.


@dataclass(frozen=True)
class Destination:
    folder: Location
    is_shared: bool = False
    """Whether other files there must stay. Otherwise the whole folder is replaced at once."""


def type_folder(name: str) -> str:
    """A node type's name as a folder's, which `urllib.parse.unquote` turns back."""
    return re.sub(r"^[._]", lambda first: f"%{ord(first[0]):02X}", quote(name, safe=""))
