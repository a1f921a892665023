"""The names of the files and folders that predictions are written to."""

import re
from urllib.parse import quote

EMBEDDINGS = "_embeddings"  # Parquet readers skip a folder whose name starts with an underscore.
PREDICTION_FILE = rf"(?:{EMBEDDINGS}/[^/]+/)?part-\d{{5}}\.parquet"
"""A pattern for the names of the files that raygnn writes."""


def type_folder(name: str) -> str:
    """Return a safe folder name for a node type. `urllib.parse.unquote` gives the type's name back."""
    return re.sub(r"^[._]", lambda first: f"%{ord(first[0]):02X}", quote(name, safe=""))
