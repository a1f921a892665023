"""Where predictions are written."""

import re
from dataclasses import dataclass
from urllib.parse import quote

from raygnn.storage.folders import Location

EMBEDDINGS = "_embeddings"  # Readers of Parquet pass over such a name.
PREDICTION_FILE = rf"(?:{EMBEDDINGS}/[^/]+/)?part-\d{{5}}\.parquet"
"""A pattern for the names of the files that raygnn writes there."""


@dataclass(frozen=True)
class Destination:
    folder: Location
    """A hidden one, from which the driver moves the files into place when all are whole."""


def type_folder(name: str) -> str:
    """A node type's name as a folder's, which `urllib.parse.unquote` turns back."""
    return re.sub(r"^[._]", lambda first: f"%{ord(first[0]):02X}", quote(name, safe=""))
