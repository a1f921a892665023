"""Load a job from a file, a dict or a `JobSpec`: apply overrides, expand `${NAME}`, validate, and report mistakes."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from raygnn.spec.database import Database
from raygnn.spec.errors import InputError, counted, excerpt, suggest, without_secrets
from raygnn.spec.fields import KeyProblem, Section
from raygnn.spec.graph import Split
from raygnn.spec.job import JobSpec, NamedCallback, Trainers
from raygnn.spec.loading import yaml_text
from raygnn.spec.loading.unknown_keys import advice
from raygnn.spec.loading.variables import FromEnvironment, expand, expand_argument
from raygnn.spec.model import Model
from raygnn.spec.optimizer import LrSchedule, Optimizer
from raygnn.spec.search import Algorithm
from raygnn.spec.tables import Table
from raygnn.spec.task import Negatives, Task

_Section = TypeVar("_Section", bound=Section)
_MOST_KEYS_SHOWN = 30
_ARGUMENTS = re.compile(
    r"(model|callbacks(\.\d+)?)\.args\.|graph\.pyg\.(args\.(?!root$)|transforms\.\d+\.|transforms\.\D)"
    r"|tune\.(searcher|scheduler|space\.model(\.(choice|grid_search)\.\d+)?)\.args\."
)

# An override may reach into a section that the file gives in its short form.
_SHORT_FORMS: dict[str, type[Section]] = {
    "task": Task,
    "model": Model,
    "training.optimizer": Optimizer,
    "training.lr_schedule": LrSchedule,
    "resources.trainers": Trainers,
    "task.negatives": Negatives,
    **dict.fromkeys(("graph.nodes", "graph.edges", "task.labels", "task.negatives.hard", "graph.split.table"), Table),
    "graph.split": Split,
    "graph.database": Database,
    **dict.fromkeys(("tune.searcher", "tune.scheduler"), Algorithm),
}


@dataclass(frozen=True)
class _Origin:
    """Where each key was set, for error messages: on a line of the job file, or by an override."""

    file: Path | None = None
    lines: Mapping[str, int] = field(default_factory=dict)
    overridden: Sequence[str] = ()

    def of(self, key: str) -> str:
        """Return the start of a message about a dotted key, such as `job.yaml, line 4: model.hidden`."""
        if any(f"{key}.".startswith(f"{other}.") or other.startswith(f"{key}.") for other in self.overridden):
            return f"{key} (overridden)" if self.file else key
        if self.file is None:
            return key or "the job"
        place = f"{self.file}, line {line}" if (line := self.line(key)) else str(self.file)
        return f"{place}: {key}" if key else place

    def line(self, key: str) -> int:
        """Return the line of the key, or else of the nearest section around it, or 0."""
        if key not in self.lines and key.replace(".0.", ".") in self.lines:  # One item may stand for a list.
            key = key.replace(".0.", ".")
        while key and key not in self.lines:
            key = key.rpartition(".")[0]
        return self.lines.get(key, 0)


def load_spec(
    job: str | os.PathLike[str] | Mapping[str, Any] | JobSpec,
    overrides: Mapping[str, Any] | None = None,
    *,
    graph_in_memory: bool = False,
) -> JobSpec:
    """Return the validated job, with `overrides` applied by dotted key. Raise `InputError` for a mistake.

    `graph_in_memory` means that the caller has the graph as a `Data` object, so the job must name no source.
    """
    overrides = overrides or {}
    if isinstance(job, str | os.PathLike):
        file = Path(job).expanduser()
        values, lines = yaml_text.parse_file(file)
        if not isinstance(values, dict):
            raise InputError(f"{file}: a job file is a YAML mapping with at least a graph key")
        values = {"name": file.stem, **values}
        origin = _Origin(file, lines, list(overrides))
    else:
        values, origin = job, _Origin()
    values = _plain(values)
    for key, value in overrides.items():
        _override(values, key, _plain(value))
    context = {"folder": origin.file and origin.file.resolve().parent, "graph_in_memory": graph_in_memory}
    try:
        return JobSpec.model_validate(_expand(values, "", origin), context=context)
    except ValidationError as error:
        raise InputError(_report(error, JobSpec, origin)) from None


def load_section(section: type[_Section], values: Any, name: str) -> _Section:
    """Validate one section outside a job. A string is read as `key=value,key=value`. Errors start with `name`."""
    if isinstance(values, str):
        given, values = parse_overrides(values.split(",")), {}
        for key, value in given.items():
            outer, _, inner = key.partition(".")
            values[outer] = values.get(outer, {}) | {inner: value} if inner else value
    try:
        return section.model_validate(values)
    except ValidationError as error:
        raise InputError(f"{name}: {_report(error, section, _Origin())}") from None


def parse_overrides(arguments: Sequence[str]) -> dict[str, Any]:
    """Read the command line's `KEY=VALUE` arguments. Values are YAML."""
    overrides = {}
    for argument in arguments:
        key, equals, text = argument.partition("=")
        if not equals or not key.strip():
            raise InputError(f"{argument!r} is not an override. Write KEY=VALUE, as in training.epochs=3")
        overrides[key.strip()] = yaml_text.parse(text, f"the value of {key}")[0]
    return overrides


def _plain(value: Any) -> Any:
    """Copy `value` into dicts and lists of our own, so that overrides never touch the caller's."""
    if isinstance(value, BaseModel):
        return value.model_dump(by_alias=True, exclude_unset=True)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value


def _override(values: dict[str, Any], dotted: str, value: Any) -> None:
    """Set a dotted key in `values`, creating the sections on the way and expanding their short forms."""
    keys = dotted.split(".")
    holder: Any = values
    for depth, key in enumerate(keys):
        parent = ".".join(keys[:depth])
        slot: str | int = key
        if isinstance(holder, list):
            if not key.isdigit() or int(key) >= len(holder):
                raise InputError(f"{dotted}: {parent} is a list of {len(holder)}, counted from 0")
            slot = int(key)
        elif not isinstance(holder, dict):
            raise InputError(f"{dotted}: {parent} is a single value, with no keys inside it")
        if depth == len(keys) - 1:
            holder[slot] = value
            return
        inner = holder.get(slot) if isinstance(holder, dict) else holder[int(slot)]
        is_a_type = parent in ("graph.node_types", "graph.edge_types", "graph.database.tables")
        section = Table if is_a_type else _SHORT_FORMS.get(".".join(keys[: depth + 1]))
        section = NamedCallback if parent == "callbacks" and key.isdigit() else section
        if inner is None and keys[depth + 1].isdigit():
            raise InputError(f"{dotted}: the job has no such list to change. Give the whole list, as in [15, 10]")
        if inner is None:
            inner = {}
        elif section is not None and not isinstance(inner, dict):
            inner = section.spelled_out(inner)
        holder[slot] = inner
        holder = inner


def _expand(value: Any, key: str, origin: _Origin) -> Any:
    """Return a copy of `value`, which is at the dotted `key`, with environment variables expanded."""
    prefix = f"{key}." if key else ""
    if isinstance(value, dict):
        return {name: _expand(item, f"{prefix}{name}", origin) for name, item in value.items()}
    if isinstance(value, list):
        return [_expand(item, f"{prefix}{index}", origin) for index, item in enumerate(value)]
    if not isinstance(value, str) or isinstance(value, FromEnvironment):
        return value
    try:
        return expand_argument(value, numbers=not key.startswith("graph.")) if _ARGUMENTS.match(key) else expand(value)
    except KeyError as name:
        raise InputError(f"{origin.of(key)}: the environment variable {name.args[0]} is not set. Set it") from None


def _report(error: ValidationError, root: type[Section], origin: _Origin) -> str:
    """Describe every unknown key, since those may be the cause of the other mistakes, or else the first mistake."""
    errors = error.errors()
    unknown = [list(map(str, each["loc"])) for each in errors if each["type"] in ("extra_forbidden", "invalid_key")]
    if not unknown:
        return _describe(errors[0], origin)
    unknown.sort(key=lambda keys: origin.line(".".join(keys)))
    lines = [
        f"{excerpt(origin.of('.'.join(keys)), 600)}: unknown key. {advice(root, keys)}"
        for keys in unknown[:_MOST_KEYS_SHOWN]
    ]
    rest = len(unknown) - len(lines)
    return "\n".join(lines + [f"And {counted(rest, 'more unknown key')}."] * bool(rest))


def _describe(error: ErrorDetails, origin: _Origin) -> str:
    """Turn one pydantic error into a message that names the key and where it was set."""
    keys = [str(part) for part in error["loc"]]
    context = error.get("ctx", {})
    cause = context.get("error")
    if isinstance(cause, KeyProblem):
        keys.append(cause.key)
    if cause is not None:
        problem = str(cause)
    elif error["type"] == "missing":
        problem = "is missing. Add it"
    elif error["type"] == "literal_error":
        choices = re.findall(r"'([^']*)'", context["expected"])
        problem = f"{error['input']!r} is not known. {suggest(str(error['input']), choices)}"
    elif error["type"] == "model_type":
        problem = f"expected keys and values, not {error['input']!r}"
    else:
        expectation = error["msg"].split(", unable to")[0].removeprefix("Input ")
        problem = f"{expectation}, not {error['input']!r}"
    return f"{excerpt(origin.of('.'.join(keys)), 600)}: {excerpt(without_secrets(problem), 600)}"
