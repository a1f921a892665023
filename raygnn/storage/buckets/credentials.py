"""Credentials for buckets, found by each cloud's own library, since obstore knows only some of the places to look."""

import errno
import os
from collections.abc import Callable
from concurrent.futures import wait
from datetime import UTC, datetime, timedelta
from typing import TYPE_CHECKING, Any, TypeVar

from raygnn.storage.threads import in_background

if TYPE_CHECKING:
    from obstore.store import GCSCredential, S3Credential

SEARCH_S = 20.0
_GCS_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_AWS_VALID_FOR = timedelta(minutes=9)  # botocore renews what has under 10 minutes left, and obstore asks again at 5.
_T = TypeVar("_T")


class AwsCredentials:
    """obstore's credential provider for S3.

    It follows the AWS SDK's usual chain: variables, profiles in `~/.aws`, SSO, and the roles of pods and instances.
    """

    def __init__(self) -> None:
        self.profile, self._found = _guarded(_search_aws)

    @property
    def are_missing(self) -> bool:
        return self._found is None

    def __call__(self) -> "S3Credential":
        keys = _guarded(self._current)
        return {
            "access_key_id": keys.access_key.strip(),
            "secret_access_key": keys.secret_key.strip(),
            "token": (keys.token or "").strip() or None,
            "expires_at": datetime.now(UTC) + _AWS_VALID_FOR,
        }

    def _current(self) -> Any:
        if self._found.method == "shared-credentials-file":  # Login tools rewrite it, and botocore reads it once.
            self._found = _search_aws()[1] or self._found
        return self._found.get_frozen_credentials()


class GoogleCredentials:
    """obstore's credential provider for GCS, which uses Google's application default credentials."""

    def __init__(self) -> None:
        import google.auth

        self._found: Any = _guarded(lambda: google.auth.default(scopes=[_GCS_SCOPE])[0])

    def __call__(self) -> "GCSCredential":
        from google.auth.transport.requests import Request

        _guarded(lambda: self._found.refresh(Request()))
        expiry = self._found.expiry
        return {"token": self._found.token, "expires_at": expiry and expiry.replace(tzinfo=UTC)}


def aws_region(profile: dict[str, Any]) -> str:
    """Return the region that the user has set, which need not be the bucket's."""
    return os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or profile.get("region") or "us-east-1"


def emulator_token() -> "GCSCredential":
    """Return a dummy token for a GCS emulator.

    Even with `skip_signature`, obstore would look for real credentials before a write.
    """
    return {"token": "emulator", "expires_at": None}


def _search_aws() -> tuple[dict[str, Any], Any]:
    """Return the profile's settings, and its credentials or None."""
    import botocore.session

    session = botocore.session.Session()
    profile = session.get_scoped_config()
    session.set_config_variable("region", aws_region(profile))  # For assuming a role. botocore ignores AWS_REGION.
    return profile, session.get_credentials()


def _guarded(search: Callable[[], _T]) -> _T:
    """Run `search` with a deadline. Any failure is a `PermissionError` without its text, which may quote a secret."""
    answer = in_background(search, "raygnn-credentials")
    if not wait([answer], SEARCH_S).done:
        raise PermissionError(errno.EACCES, f"no credentials (the search took over {SEARCH_S:g} s)")
    if (error := answer.exception()) is not None:
        raise PermissionError(errno.EACCES, f"no credentials ({type(error).__name__})")
    return answer.result()
