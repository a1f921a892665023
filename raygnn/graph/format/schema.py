"""The schema of a graph: its feature columns, its edge columns and the names of its edge types."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal

from raygnn.spec.errors import InputError, listing, suggest

TimeKind = Literal["integer", "number", "date", "int64", "date_ns"]
"""The kind of the user's times. The last two have more digits than a float64. `times.py` says how each is stored."""
FeatureDtype = Literal["float32", "float16", "bfloat16"]
FEATURE_DTYPES: dict[str, FeatureDtype] = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


@dataclass(frozen=True)
class Rule:
    """How a numeric feature group is scaled and imputed.

    A value becomes `(x - shift) * factor`, after a logarithm if `scale` is `log`. A missing value becomes `fill` before
    it is shifted.
    """

    scale: str | None = None
    """The kind of scaling. Fitting turns the default, `auto`, into `standard`, or into None if nothing is scaled."""
    missing: str | float | None = None
    fill: list[float] = field(default_factory=list)
    shift: list[float] = field(default_factory=list)
    factor: list[float] = field(default_factory=list)
    """`fill`, `shift` and `factor` have a value for each column, and are empty until the rule is fitted."""


@dataclass(frozen=True)
class TextEncoder:
    """How text becomes features without a list of its values: by hashing words or categories, or by a model."""

    kind: Literal["words", "hashed", "text"]
    model: str = field(default="", compare=False)
    """The name or the folder of a sentence-transformers model."""
    digest: str = ""
    """A hash of that model's files."""


@dataclass(frozen=True)
class FeatureGroup:
    """Adjacent columns of the feature matrix that come from one column or file of the input."""

    name: str
    width: int
    categories: list[str] | None = None
    """For a one-hot group, the value that each column stands for."""
    rule: Rule | None = None
    dates: bool = False
    encoder: TextEncoder | None = None

    @property
    def is_sparse(self) -> bool:
        """Whether a row has only a few values that are not zero."""
        return bool(self.categories) or (self.encoder is not None and self.encoder.kind != "text")


@dataclass(frozen=True)
class Features:
    """The columns, dtype and layout of one node type's stored feature matrix."""

    groups: list[FeatureGroup]
    dtype: FeatureDtype
    layout: Literal["dense", "sparse"]
    entries: int
    """The number of values that are not zero."""

    @property
    def width(self) -> int:
        return sum(group.width for group in self.groups)

    @property
    def value_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2


@dataclass(frozen=True)
class EdgeColumns:
    """The optional data that the edges of one type have: a time, a weight, features and a relation."""

    time: TimeKind | None = None
    weight: bool = False
    features: list[FeatureGroup] = field(default_factory=list)
    relations: list[str] = field(default_factory=list)
    """If the type has a *relation column*: the names of its relations. Each edge has an int16 index into them."""

    @property
    def width(self) -> int:
        return sum(group.width for group in self.features)

    @property
    def row_bytes(self) -> int:
        return 8 * bool(self.time) + 4 * (self.weight + self.width) + 2 * bool(self.relations)


@dataclass(frozen=True)
class EdgeName:
    """The name of an edge type: PyG's (source type, relation, target type) triple."""

    source: str
    relation: str
    target: str
    table: str = field(default="", compare=False)
    """The name of the table whose relation column gave this type, if one did."""

    @property
    def triple(self) -> tuple[str, str, str]:
        return self.source, self.relation, self.target

    def __str__(self) -> str:
        return "__".join(self.triple)

    def reversed(self) -> "EdgeName":
        return EdgeName(self.target, f"rev_{self.relation}", self.source, self.table and f"rev_{self.table}")

    def of_relations(self, relations: Sequence[str]) -> list["EdgeName"]:
        """Return a name for each of this type's `EdgeColumns.relations`, or only this name if it has none."""
        return [EdgeName(self.source, each, self.target, self.relation) for each in relations] or [self]


def short_names(names: Sequence[EdgeName]) -> list[str]:
    """Return each edge type's name for messages: its relation if that is unique, and otherwise the full triple."""
    uses = Counter(name.relation for name in names)
    return [name.relation if uses[name.relation] == 1 else str(name) for name in names]


def find_edge_types(wanted: str, names: Sequence[EdgeName], key: str) -> list[int]:
    """Return the indices of the edge types that the user's name `wanted` matches, or raise an error about `key`.

    `wanted` is a relation, `SOURCE__RELATION__TARGET`, or a table of several relations.
    """
    found = [index for index, name in enumerate(names) if wanted in (name.relation, str(name), name.table or None)]
    if not found:
        choices = dict.fromkeys([*filter(None, (name.table for name in names)), *short_names(names)])
        raise InputError(f"{key}: the graph has no edge type {wanted!r}. Choose from: {listing(choices)}")
    return found


def find_node_type(wanted: str, names: Sequence[str], key: str) -> int:
    if wanted not in names:
        raise InputError(f"{key}: the graph has no node type {wanted!r}. {suggest('', names)}")
    return names.index(wanted)
