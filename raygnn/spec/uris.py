"""Parse and validate the `s3://` and `gs://` URIs that a job may give in place of local paths."""

import re

from raygnn.spec.errors import InputError


def split_uri(uri: str) -> tuple[str, str, str]:
    """Return the scheme, the bucket and the prefix, which may be empty."""
    scheme, _, rest = uri.partition("://")
    bucket, _, prefix = rest.partition("/")
    if "@" in rest and ":" in rest.partition("@")[0]:
        raise InputError(f"a {scheme}:// URI may not hold credentials. Put them in the environment")
    if scheme not in ("s3", "gs"):
        raise InputError(f"{uri} is not a place that raygnn can use. Give a local path, or an s3:// or gs:// URI")
    if not re.fullmatch(r"[\w.-]+", bucket) or "?" in prefix or {"", ".", ".."} & set(rest.split("/")):
        raise InputError(f"{uri} is not a folder in a bucket. Write {scheme}://BUCKET/PREFIX")
    return scheme, bucket, prefix
