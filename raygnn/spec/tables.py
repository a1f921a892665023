"""The tables that a job reads: of nodes, of edges, of labels and of pairs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from raygnn.spec.fields import Count, InputPath, InputPaths, KeyProblem, Listed, Section

Separator = Annotated[str, Field(min_length=1, max_length=8)]


class Feature(Section):
    """A column of the node table, or a file of features keyed by id."""

    column: str | None = None
    path: InputPath | None = None
    id: str | None = None
    columns: Annotated[list[str], Listed] | None = None
    encoding: Literal["auto", "indices", "values", "number", "category"] = "auto"
    width: Count | None = None
    separator: Separator | None = None

    @classmethod
    def spelled_out(cls, given: Any) -> Any:
        return {"column": given} if isinstance(given, str | int) else given

    @property
    def is_json(self) -> bool:
        return self.path is not None and ".json" in [suffix.lower() for suffix in self.path.suffixes[-2:]]

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.column is None) == (self.path is None):
            raise ValueError("a feature is either a column's name or {path: FILE}")
        fitting = ("width",) if self.is_json else ("id", "columns") if self.path else ()
        for key, kind in (("id", "table"), ("columns", "table"), ("width", "JSON")):
            if getattr(self, key) is not None and key not in fitting:
                raise KeyProblem(key, f"applies only to a {kind} file of features. Remove it")
        if self.separator is not None and (self.column is None or self.encoding == "number"):
            raise KeyProblem("separator", "applies only to a column of categories. Remove it")
        encodings = ("indices", "values") if self.is_json else ("number", "category")
        if self.encoding not in ("auto", *encodings):
            raise KeyProblem("encoding", f"is {' or '.join(encodings)} here")
        return self


class Table(Section):
    path: InputPaths | None = None

    @classmethod
    def spelled_out(cls, given: Any) -> Any:
        return given if isinstance(given, dict | Section) else {"path": given}

    @property
    def paths(self) -> list[Path]:
        return self.path if isinstance(self.path, list) else [self.path] if self.path else []

    @model_validator(mode="after")
    def _check_path(self) -> Self:
        if self.path is None and not isinstance(self, NodeTable):
            raise KeyProblem("path", "is missing. Add it")
        return self


class Labelled(Table):
    label: Annotated[list[str], Listed] = []
    unlabelled: Annotated[list[str], Listed] = []
    label_separator: Separator | None = None
    time: str | None = None

    @property
    def label_columns(self) -> list[str]:
        return self.label or ["label"]

    def label_among(self, features: Sequence[Feature]) -> str | None:
        named = {name.strip().lower() for item in features for name in (item.column, *(item.columns or ())) if name}
        return next((name for name in self.label_columns if name.strip().lower() in named), None)


class NodeTable(Labelled):
    """Without a `path`, the nodes are the ids that the edges name."""

    id: str = "id"
    features: Annotated[list[Feature], Listed] = []

    @model_validator(mode="after")
    def _check(self) -> Self:
        if label := self.label_among(self.features):
            raise KeyProblem("features", f"the label {label!r} cannot also be a feature. Remove it")
        if self.path is None and (self.label or self.time or any(item.column for item in self.features)):
            raise KeyProblem("path", "is missing, and columns are named. Give the table that has them")
        return self


class EdgeTable(Labelled):
    source: str = "source"
    target: str = "target"
    source_type: str | None = None
    target_type: str | None = None
    relation: str | None = None
    reverse: bool = False
    weight: str | None = None
    features: Annotated[list[Feature], Listed] = []

    @field_validator("features")
    @classmethod
    def _only_columns(cls, features: list[Feature]) -> list[Feature]:
        if any(item.path for item in features):
            raise ValueError("an edge's features are columns of its own table. Name those")
        return features


class LabelTable(Labelled):
    id: str = "id"


class PairTable(Table):
    source: str = "source"
    target: str = "target"
