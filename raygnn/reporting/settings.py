"""A run's settings as text by dotted key, and those in which several runs differ. Secrets are hidden."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

from raygnn.reporting.record import Record
from raygnn.runs.folder.result_file import defaults_of
from raygnn.runs.folder.resuming import CODE, FUNCTIONS, INPUT, SOURCES
from raygnn.spec.defaults.first_release import DEFAULTS
from raygnn.spec.errors import without_secrets
from raygnn.spec.fields import Section
from raygnn.spec.job import JobSpec
from raygnn.storage import fingerprints

_NOT_SETTINGS = ("version", "name", "output", "tensorboard")
_MAIN = ("seed", "task.name", "training.epochs", "training.batch_size", "training.lr")
_ARGUMENT = re.compile(r"\.(model\.args|graph\.pyg\.(args|transforms))\.")
_CREDENTIAL = re.compile(
    r"(token|secret|passw(or)?d|credentials?|auth(orization)?|(api|access|secret|private).?key)$", re.IGNORECASE
)
_LONGEST_SETTING, _LONGEST_WORD = 5, 15  # characters, as in `spec.loading.variables`
_TEMPLATE = re.compile(r"\$\{\w+\}")
_SOURCE = re.compile(r"graph\.(?!partitions|static)|task\.labels")
_HIDDEN = "***"


@dataclass(frozen=True)
class Settings:
    """The settings of one run, from its `spec.yaml`."""

    values: dict[str, str]
    chosen: frozenset[str]
    """The keys that are not at their defaults."""
    data: str | None = None
    """The fingerprint of the graph's input and of how it is read."""

    @classmethod
    def of(cls, record: Record) -> "Settings":
        spec = {key: value for key, value in record.spec.items() if key not in _NOT_SETTINGS}
        spec = _without_credentials(spec, "", record.result.get("version") == 1)
        found = {key: (_text(value), is_chosen) for key, value, is_chosen in _leaves(spec, JobSpec, "")}
        if "resources.trainers.max" in found and "resources.trainers.min" in found:
            least, most = (found.pop(f"resources.trainers.{end}")[0] for end in ("min", "max"))
            found["resources.trainers"] = most if least == most else f"{{min: {least}, max: {most}}}", True
        if (hops := found.get("training.num_neighbors")) and found.get("training.eval_num_neighbors") == hops:
            found["training.eval_num_neighbors"] = hops[0], False
        if found:
            found |= _from_identity(record.result, found)
        chosen = frozenset(key for key, (_, is_chosen) in found.items() if is_chosen)
        return cls(
            {key: text for key, (text, _) in found.items()}, chosen, record.result.get("identity", {}).get(INPUT)
        )

    @property
    def main(self) -> dict[str, str]:
        """The settings that were chosen, and the few that every reader looks for."""
        return {key: text for key, text in self.values.items() if key in self.chosen or key in _MAIN}


def differing(runs: Sequence[Settings]) -> list[str]:
    """Return the keys whose values are not the same in all runs. A run without a `spec.yaml` does not count.

    A key that some runs lack, as those of an earlier release do, differs only if another run has chosen a value.
    """
    known = [run for run in runs if run.values]
    keys = dict.fromkeys(key for run in known for key in run.values)
    chosen = frozenset[str]().union(*(run.chosen for run in known))
    is_mixed = len({"graph.store" in run.chosen for run in known}) > 1
    if is_mixed and known[0].data and len({run.data for run in known}) == 1:
        # A search's trials name the store, and its best run the input that the store was built from.
        chosen = frozenset(key for key in chosen if not _SOURCE.match(key))
    return [key for key in keys if key in chosen and len({run.values.get(key) for run in known}) > 1]


def _leaves(values: Mapping[Any, Any], section: type[Section] | None, prefix: str) -> Iterator[tuple[str, Any, bool]]:
    """Yield each dotted key with its value, and whether that is other than the default in `section`.

    The values are not validated, since that would need the run's environment variables and import its code.
    """
    fields = {field.alias or name: field for name, field in section.model_fields.items()} if section else {}
    for name, value in values.items():
        key, field = f"{prefix}{name}", fields.get(name)
        inner = field and _section_in(field.annotation)
        if isinstance(value, dict) and inner and name in ("node_types", "edge_types"):
            for type_name, table in value.items():
                yield from _leaves(table or {}, inner, f"{key}.{type_name}.")
        elif isinstance(value, dict) and value:
            yield from _leaves(value, inner, f"{key}.")
        elif isinstance(value, list) and value:
            yield key, [_item(each, inner) for each in value], field is None or value != field.default
        else:
            yield key, value, value not in (None, [], {}) and (field is None or value != field.default)


def _item(value: Any, section: type[Section] | None) -> Any:
    """Return a list's item without its defaults. A feature that is only a column becomes that column's name."""
    if isinstance(value, list):
        return [_item(each, section) for each in value]
    if not isinstance(value, dict):
        return value
    chosen = {key: each for key, each, is_chosen in _leaves(value, section, "") if is_chosen}
    return chosen["column"] if list(chosen) == ["column"] else chosen


def _section_in(annotation: Any) -> type[Section] | None:
    if isinstance(annotation, type) and issubclass(annotation, Section):
        return annotation
    return next(filter(None, map(_section_in, get_args(annotation))), None)


def _without_credentials(value: Any, key: str, is_first_version: bool) -> Any:
    """Hide the arguments of a model or a dataset that are named like credentials, unless they are `${NAME}` templates.

    Version 1 of the run folder saved what came from the environment, so there any long word is hidden too.
    """
    if _ARGUMENT.match(key) and value is not None and not _TEMPLATE.fullmatch(str(value)):
        if _CREDENTIAL.search(key) and len(str(value)) > _LONGEST_SETTING:
            return _HIDDEN
        if is_first_version and isinstance(value, str) and len(value) > _LONGEST_WORD and not value.startswith("/"):
            return _HIDDEN
    if isinstance(value, dict):
        return {name: _without_credentials(each, f"{key}.{name}", is_first_version) for name, each in value.items()}
    return [_without_credentials(each, key, is_first_version) for each in value] if isinstance(value, list) else value


def _text(value: Any) -> str:
    if isinstance(value, list):
        return f"[{','.join(map(_text, value))}]"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key}: {_text(each)}" for key, each in value.items()) + "}"
    return json.dumps(value) if value is None or isinstance(value, bool) else without_secrets(str(value))


def _from_identity(result: dict[str, Any], known: Mapping[str, tuple[str, bool]]) -> dict[str, tuple[str, bool]]:
    """Return what tells runs apart and is not in `spec.yaml`. Code and environment variables get a short hash."""
    identity, is_old = result.get("identity", {}), defaults_of(result) != DEFAULTS
    found = {"defaults": ("0.1" if is_old else "current", is_old)}
    is_warm = known.get("training.init_from", ("", False))[1]  # `CODE` then covers the weights that it started from.
    if any(code := [identity.get(key) for key in (CODE, SOURCES, FUNCTIONS)[is_warm:]]):
        found["code"] = f"#{fingerprints.of_value(code)[:6]}", True
    for key, digest, _ in _leaves(identity.get("model.args") or {}, None, "model.args."):
        if digest and key.endswith(".digest") and (argument := key.removesuffix(".digest")) in known:
            found[argument] = f"{known[argument][0]}#{str(digest)[:6]}", True
    return found
