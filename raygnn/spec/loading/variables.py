"""Expand `${NAME}` in a job, and keep secrets from the environment out of a run's files.

Keys with a schema hold paths, names and numbers, so their expanded values are recorded. The arguments of a model or a
dataset may hold anything, including secrets. So an argument from the environment is recorded as its `${NAME}` template,
with a slow hash that shows whether the value has changed. A credential has no hash, since it may be rotated without
changing the model.
"""

import hashlib
import json
import os
import re
from collections.abc import Callable, Iterator
from typing import Any, Self

from raygnn.spec.errors import hide_in_errors

_VARIABLE = re.compile(r"(\$?)\$\{(\w+)(?::-([^}]*))?\}")
_NUMBER_OR_BOOLEAN = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?|true|false")
_CREDENTIAL = re.compile(r"(token|secret|password|passwd|credentials?|(api|access|secret|private)_?key)$", re.I)
_LONGEST_SETTING = 5  # A value of up to this many characters, as in `PAD_TOKEN=0`, is not a credential.
_LONGEST_WORD = 15  # Longer text is hidden in errors, whatever its variable is called.
_TEMPLATE, _DIGEST = "from_environment", "digest"


class FromEnvironment(str):
    """A string that came from the environment, and remembers the `${NAME}` template that it was expanded from."""

    template: str

    def __new__(cls, text: str, template: str = "") -> Self:
        self = super().__new__(cls, text)
        self.template = template
        for name in _names_in(template):  # A model's own error may quote a value.
            value = os.environ.get(name, "")
            is_opaque = len(value) > _LONGEST_WORD and not value.startswith("/")
            if is_opaque or _is_credential(value, f"${{{name}}}"):
                hide_in_errors(value, f"${{{name}}}")
        return self

    @property
    def is_credential(self) -> bool:
        return _is_credential(self, self.template)

    @property
    def digest(self) -> str | None:
        """A slow, salted hash of the value, or None for a credential."""
        if self.is_credential:
            return None
        text, salt = (each.encode(errors="surrogateescape") for each in (self, self.template))
        return hashlib.scrypt(text, salt=salt, n=2**14, r=8, p=1, dklen=16).hex()


def expand(template: str) -> str:
    """Replace `${NAME}` and `${NAME:-default}`. `$${` is a literal `${`. Raise `KeyError` for an unset name."""
    return substitute(
        template, lambda name, default: os.environ[name] if default is None else os.environ.get(name, default)
    )


def substitute(template: str, value_of: Callable[[str, str | None], str]) -> str:
    """Replace each variable with `value_of(name, default)`, where `default` is None if the template gives none."""
    return _VARIABLE.sub(lambda match: match[0][1:] if match[1] else value_of(match[2], match[3]), template)


def expand_argument(template: str, *, numbers: bool) -> Any:
    """Expand an argument of a model or dataset. Text from the environment is returned as `FromEnvironment`.

    With `numbers`, an expansion that reads as a number or a boolean is converted to one, unless it is a credential.
    """
    text = expand(template)
    is_from_environment = any(name in os.environ for name in _names_in(template))
    is_secret = is_from_environment and _is_credential(text, template)
    if numbers and text != template and _NUMBER_OR_BOOLEAN.fullmatch(text) and not is_secret:
        return json.loads(text)
    return FromEnvironment(text, template) if is_from_environment else text


def _is_credential(text: str, template: str) -> bool:
    return len(text) > _LONGEST_SETTING and _names_only_credentials(template)


def _names_only_credentials(template: str) -> bool:
    return all(map(_CREDENTIAL.search, _names_in(template)))


def _names_in(template: str) -> list[str]:
    return [match[2] for match in _VARIABLE.finditer(template) if not match[1]]


def changing_text(value: Any, change: Callable[[str], Any]) -> Any:
    """Copy nested dicts and lists, with each string among their values changed."""
    if isinstance(value, dict):
        return {key: changing_text(item, change) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(changing_text(item, change) for item in value)
    return change(value) if isinstance(value, str) else value


def as_written(value: Any) -> Any:
    """Undo expansion, to write a job file: restore each `${NAME}` template, and escape any literal `${`."""
    return changing_text(
        value, lambda text: text.template if isinstance(text, FromEnvironment) else text.replace("${", "$${")
    )


def literal(template: str) -> str:
    """Escape the variables of a template, so that it expands to itself."""
    return re.sub(r"(?<!\$)\$\{", "$${", template)


def as_recorded(arguments: Any) -> Any:
    """Return arguments for a JSON record, with each value from the environment replaced by its template and hash."""
    return changing_text(
        arguments,
        lambda text: {_TEMPLATE: text.template, _DIGEST: text.digest} if isinstance(text, FromEnvironment) else text,
    )


def from_recorded(recorded: Any, known: Any = None) -> Any:
    """Undo `as_recorded`, taking each value from the `known` arguments, or else from the environment.

    Raises:
        LookupError: A variable is not set, or has changed. The message says which.
    """
    if isinstance(recorded, list):
        return [from_recorded(item, known) for item in recorded]
    if not isinstance(recorded, dict):
        return recorded
    if recorded.keys() != {_TEMPLATE, _DIGEST}:
        return {key: from_recorded(item, known) for key, item in recorded.items()}
    template = str(recorded[_TEMPLATE])
    try:
        same = [text for text in variables_in(known) if text.template == template]
        text = same[0] if same else FromEnvironment(expand(template), template)
    except KeyError as name:
        raise LookupError(f"the environment variable {name.args[0]} is not set") from None
    if not (_names_only_credentials(template) if recorded[_DIGEST] is None else text.digest == recorded[_DIGEST]):
        raise LookupError(f"{template} has another value now")
    return text


def texts_in(value: Any) -> Iterator[str]:
    """Yield the strings among nested keys and values."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for item in value.items() if isinstance(value, dict) else value:
            yield from texts_in(item)


def variables_in(value: Any) -> list[FromEnvironment]:
    return [text for text in texts_in(value) if isinstance(text, FromEnvironment)]
