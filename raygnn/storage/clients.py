"""pyarrow's clients for S3 and GCS, set up from the environment and with limits on every wait."""

import os
from datetime import timedelta
from functools import lru_cache
from typing import Any

from pyarrow import fs

CREDENTIALS = {
    "s3": "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the profile or role, and its rights to the bucket",
    "gs": "Check GOOGLE_APPLICATION_CREDENTIALS or the service account, and its rights to the bucket",
}
ENDPOINT = {
    "s3": "Check the URI, the network, AWS_ENDPOINT_URL and AWS_REGION",
    "gs": "Check the URI, the network and GOOGLE_APPLICATION_CREDENTIALS",
}


def connect(scheme: str, bucket: str, *, patient: bool) -> Any:
    settings = frozenset(item for item in os.environ.items() if item[0].startswith(("AWS_", "GOOGLE_", "STORAGE_")))
    return _connect(scheme, bucket, patient, settings)


@lru_cache(maxsize=16)
def _connect(scheme: str, bucket: str, patient: bool, settings: frozenset[tuple[str, str]]) -> Any:
    env = dict(settings)
    if scheme == "gs":
        options: dict[str, Any] = {}
        if emulator := env.get("STORAGE_EMULATOR_HOST"):
            protocol, _, host = emulator.rstrip("/").rpartition("://")
            options = {"anonymous": True, "scheme": protocol or "http", "endpoint_override": host}
        return fs.GcsFileSystem(retry_time_limit=timedelta(seconds=30 if patient else 4), **options)
    endpoint = env.get("AWS_ENDPOINT_URL_S3") or env.get("AWS_ENDPOINT_URL") or ""
    protocol, _, host = endpoint.rstrip("/").rpartition("://")
    region = env.get("AWS_REGION") or env.get("AWS_DEFAULT_REGION")
    return fs.S3FileSystem(
        region=region or ("us-east-1" if host else fs.resolve_s3_region(bucket)),
        scheme=protocol or "https",
        endpoint_override=host or None,
        connect_timeout=5 if patient else 3,
        request_timeout=15 if patient else 4,  # of silence, not for the whole transfer
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=3 if patient else 2),
        background_writes=False,  # which would queue a whole file in memory
        allow_delayed_open=True,  # so that a small file is one request
    )
