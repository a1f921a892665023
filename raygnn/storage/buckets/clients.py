"""obstore's clients for S3 and GCS, configured from the environment and with a timeout on every request."""

import errno
import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from functools import lru_cache, partial
from typing import TypeAlias

import requests
from obstore.store import GCSStore, S3Store

from raygnn.storage.buckets.credentials import AwsCredentials, GoogleCredentials, aws_region, emulator_token

Client: TypeAlias = S3Store | GCSStore

CREDENTIALS = {
    "s3": "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or the profile or role, and its rights to the bucket",
    "gs": "Check GOOGLE_APPLICATION_CREDENTIALS or the service account, and its rights to the bucket",
}
ENDPOINT = {
    "s3": "Check the URI, the network, AWS_ENDPOINT_URL and AWS_REGION",
    "gs": "Check the URI, the network and GOOGLE_APPLICATION_CREDENTIALS",
}
_SETTINGS = ("AWS_", "GOOGLE_", "CLOUDSDK_", "STORAGE_", "HOME")
_CONNECT_S = 5
_URL = re.compile(r"https?://([\w.-]+|\[[\da-f:]+\])(:\d{1,5})?(/[\w./-]*)?", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True)
class Timeouts:
    """How long a client waits for a server, and how it retries."""

    silence_s: float
    """The longest wait for a response to begin or to continue, including the time to send the request."""
    retry_s: float
    """How long after its first try a failed request may be repeated."""
    backoff_s: float
    """The shortest pause between tries, of which there are at most 11."""


PATIENT = Timeouts(silence_s=15, retry_s=20, backoff_s=0.7)
BRIEF = Timeouts(silence_s=4, retry_s=2, backoff_s=0.1)


def connect(scheme: str, bucket: str, timeouts: Timeouts) -> Client:
    """Return a client for a bucket. It is cached until the environment's cloud settings change."""
    settings = frozenset(item for item in os.environ.items() if item[0].startswith(_SETTINGS))
    return _client(_client_factory(scheme, bucket, settings), timeouts)


def forget() -> None:
    """Make the next request look for the credentials and the region again."""
    _client_factory.cache_clear()


@lru_cache(maxsize=32)
def _client(factory: Callable[..., Client], timeouts: Timeouts) -> Client:
    backoff = timedelta(seconds=timeouts.backoff_s)
    return factory(
        client_options={
            "allow_http": True,
            "connect_timeout": timedelta(seconds=_CONNECT_S),
            "read_timeout": timedelta(seconds=timeouts.silence_s),
            "timeout": timedelta(days=7),  # The default of 30 s would end a download that is making progress.
        },
        retry_config={
            "max_retries": 10,
            "retry_timeout": timedelta(seconds=timeouts.retry_s),
            "backoff": {"init_backoff": backoff, "max_backoff": 6 * backoff, "base": 3},
        },
    )


@lru_cache(maxsize=16)
def _client_factory(scheme: str, bucket: str, settings: frozenset[tuple[str, str]]) -> Callable[..., Client]:
    return _s3_factory(bucket, dict(settings)) if scheme == "s3" else _gcs_factory(bucket, dict(settings))


def _s3_factory(bucket: str, env: dict[str, str]) -> Callable[..., Client]:
    credentials = AwsCredentials()
    profile = credentials.profile
    given = env.get("AWS_ENDPOINT_URL_S3") or env.get("AWS_ENDPOINT_URL") or profile.get("endpoint_url")
    endpoint = given and _checked_url(given, "https", "AWS_ENDPOINT_URL")
    region = aws_region(profile)
    region = _real_region(endpoint or _aws_endpoint(region), bucket) or region
    endpoint = endpoint or _aws_endpoint(region)
    return partial(
        S3Store,
        bucket,
        region=region,
        endpoint=endpoint,
        aws_endpoint_url_s3=endpoint,
        credential_provider=credentials,
        skip_signature=credentials.are_missing,  # A public bucket needs none.
    )


def _gcs_factory(bucket: str, env: dict[str, str]) -> Callable[..., Client]:
    if emulator := env.get("STORAGE_EMULATOR_HOST"):
        url = _checked_url(emulator, "http", "STORAGE_EMULATOR_HOST")
        return partial(GCSStore, bucket, base_url=url, credential_provider=emulator_token)
    return partial(GCSStore, bucket, credential_provider=GoogleCredentials())


def _aws_endpoint(region: str) -> str:
    domain = "amazonaws.com.cn" if region.startswith("cn-") else "amazonaws.com"
    return _checked_url(f"s3.{region}.{domain}", "https", "AWS_REGION")


def _real_region(endpoint: str, bucket: str) -> str | None:
    """Ask S3 which region a bucket is in.

    S3 names a bucket's region in any answer about it, even a refusal. obstore does not show that header.
    """
    try:
        answer = requests.head(f"{endpoint}/{bucket}", timeout=BRIEF.silence_s, allow_redirects=False)
    except (OSError, ValueError):
        return None
    return answer.headers.get("x-amz-bucket-region")


def _checked_url(text: str, default_scheme: str, setting: str) -> str:
    url = text.strip().rstrip("/")
    url = url if "://" in url else f"{default_scheme}://{url}"
    if not _URL.fullmatch(url):  # It is not shown, since it may hold a password.
        raise OSError(errno.EINVAL, f"{setting} does not give an address of the form https://HOST:PORT")
    return url
