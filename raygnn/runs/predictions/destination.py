"""The names of the files and folders that predictions are written to."""

import re
from urllib.parse import quote

EMBEDDINGS = "_embeddings"  # Readers of Parquet pass over such a name.
PREDICTION_FILE = rf"(?:{EMBEDDINGS}/[^/]+/)?part-\d{{5}}\.parquet"
"""A pattern for the names of the files that raygnn writes."""


def type_folder(name: str) -> str:
    """A node type's name as a folder's, which `urllib.parse.unquote` turns back."""
    return re.sub(r"^[._]", lambda first: f"%{ord(first[0]):02X}", quote(name, safe=""))
