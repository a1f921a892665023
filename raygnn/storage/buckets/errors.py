"""Turn obstore's exceptions into `OSError`s with a short cause.

obstore's own message is never shown: it may quote a server's response, which may contain a secret.
"""

import errno
import re

from obstore import exceptions

_REFUSED = re.compile(r"AccessDenied|AccessKey|Signature|Token")
_ERRNOS = {
    "400": errno.EINVAL,
    "401": errno.EACCES,
    "403": errno.EACCES,
    "416": errno.ERANGE,
    "501": errno.ENOTSUP,
    "NotImplemented": errno.ENOTSUP,
}
_NETWORK = {
    "timed ?out": (errno.ETIMEDOUT, "the server did not answer in time"),
    "ConnectionRefused": (errno.EIO, "the connection was refused"),
    "dns error": (errno.EIO, "the server's name is not known"),
    "certificate": (errno.EIO, "the server's certificate is not trusted"),
    "redirect": (errno.EINVAL, "the bucket is in another region"),
}


class Conflict(OSError):
    """An object is not the version that a read or a conditional write expected."""

    @classmethod
    def at(cls, uri: str) -> "Conflict":
        return cls(errno.ESTALE, "the file has changed meanwhile", uri)


def as_os_error(error: Exception, uri: str) -> OSError:
    if isinstance(error, exceptions.PreconditionError | exceptions.AlreadyExistsError):
        return Conflict.at(uri)
    return OSError(*_cause(error), uri)


def _cause(error: Exception) -> tuple[int, str]:
    text = str(error)
    if isinstance(error, exceptions.InvalidPathError):
        return errno.EILSEQ, "a file's name has `//`, a part `.` or `..`, or a control character"
    status = _find(r"status code: (\d{3})", text)
    code = _find(r"<Code>(\w+)</Code>", text) or _find(r"\(code: (\w+)\)", text)
    if isinstance(error, FileNotFoundError) or status == "404":
        return errno.ENOENT, "No such bucket" if code == "NoSuchBucket" else "No such file"
    if status or code:
        number = errno.EACCES if _REFUSED.search(code) else _ERRNOS.get(code) or _ERRNOS.get(status, errno.EIO)
        return number, f"the server answered {f'{status} {code}'.strip()}"
    if isinstance(error, exceptions.UnauthenticatedError):
        return errno.EACCES, _find(r"(no credentials \(.*?\))", text) or "no credentials"
    found = (cause for sign, cause in _NETWORK.items() if re.search(sign, text, re.IGNORECASE))
    return next(found, (errno.EIO, "the connection broke, or the answer was not a bucket server's"))


def _find(pattern: str, text: str) -> str:
    return match[1] if (match := re.search(pattern, text)) else ""
