"""Parse YAML, and keep the line number of every key for error messages."""

import re
from pathlib import Path
from typing import Any

import yaml

from raygnn.spec.errors import InputError
from raygnn.spec.units import MB, format_size

MOST_BYTES = 4 * MB
MOST_VALUES = 200_000
MOST_DEPTH = 32


class _Loader(yaml.SafeLoader):
    """Reads `1e-3` as a number, which PyYAML's YAML 1.1 does not."""


_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$"), list("-+0123456789.")
)


def parse(text: str | bytes, origin: str) -> tuple[Any, dict[str, int]]:
    """Return the value that `text` holds, and the line of each dotted key in it."""
    try:
        loader = _Loader(text)
        root = loader.get_single_node()
        if root is None:
            return None, {}
        lines = _key_lines(root, origin)
        return loader.construct_document(root), lines
    except yaml.MarkedYAMLError as error:
        mark = error.problem_mark or error.context_mark
        where = f"{origin}, line {mark.line + 1}" if mark else origin
        begun = error.context_mark
        context = f" ({error.context}, from line {begun.line + 1})" if begun and error.context else ""
        raise InputError(f"{where}: not valid YAML: {error.problem}{context}") from None
    except yaml.YAMLError:
        raise InputError(f"{origin}: not YAML text. Save it as UTF-8") from None
    except RecursionError:
        raise InputError(f"{origin}: nested more than {MOST_DEPTH} levels deep") from None
    except InputError:
        raise
    except (ValueError, LookupError) as error:
        raise InputError(f"{origin}: not valid YAML: {error}. Put the value in quotes") from None


def parse_file(path: Path) -> tuple[Any, dict[str, int]]:
    try:
        with path.open("rb") as file:
            text = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise InputError(f"{path}: cannot read the job file: {error.strerror}. Check the path") from None
    if len(text) > MOST_BYTES:
        raise InputError(f"{path}: a job file may hold {format_size(MOST_BYTES)} at most. Is this one?")
    return parse(text, str(path))


def _key_lines(root: yaml.Node, origin: str) -> dict[str, int]:
    """Return the line of each dotted key. Refuse a duplicate key, and a document that is too large or too deep."""
    lines: dict[str, int] = {}
    pending: list[tuple[tuple[str, ...], yaml.Node]] = [((), root)]
    while pending:
        keys, node = pending.pop()
        if len(keys) > MOST_DEPTH or len(lines) > MOST_VALUES:
            raise InputError(f"{origin}: more than {MOST_VALUES:,} values or {MOST_DEPTH} levels of nesting")
        children = []
        if isinstance(node, yaml.MappingNode):
            children = [(str(key.value), key.start_mark.line + 1, value) for key, value in node.value]
        elif isinstance(node, yaml.SequenceNode):
            children = [(str(index), item.start_mark.line + 1, item) for index, item in enumerate(node.value)]
        seen: dict[str, int] = {}
        for key, line, value in children:
            dotted = ".".join((*keys, key))
            if key in seen:
                raise InputError(f"{origin}, line {line}: {dotted} is also set on line {seen[key]}. Keep one")
            seen[key] = lines[dotted] = line
            pending.append(((*keys, key), value))
    return lines
