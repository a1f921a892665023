"""The sections of a job that describe its tables: nodes, edges, features, labels, splits and node pairs."""

import codecs
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from raygnn.spec.fields import (
    AtMost,
    Duration,
    InMemory,
    KeyProblem,
    Listed,
    Number,
    Positive,
    Section,
    TablePaths,
    input_path,
)

MOST_WIDTH = 10_000_000  # The most features that one list may give.
TEXT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"

Query = Annotated[str, Field(pattern=r"\S", max_length=100_000)]
Separator = Annotated[str, Field(min_length=1, max_length=8)]


class Files(Section):
    """Where a table is, and how its files are written."""

    path: TablePaths = None
    format: Literal["auto", "uint32"] = "auto"
    header: bool | None = None
    delimiter: str = "auto"
    comment: Annotated[str, Field(max_length=8)] | None = None
    charset: str | None = None
    decimal: Literal["auto", ".", ","] = "auto"
    date_order: Literal["auto", "day_first", "month_first"] = "auto"
    na_values: Annotated[list[str], Listed] | None = None
    match_case: bool | None = None
    file_column: Annotated[str, Field(pattern=r"\S")] | None = None

    first_columns: ClassVar[tuple[str, ...]] = ()
    """The keys that default to columns 0, 1, ... in a file without a header."""

    @classmethod
    def spelled_out(cls, given: Any) -> Any:
        given = given if isinstance(given, dict | Section) else {"path": given}
        if isinstance(given, dict) and (given.get("header") is False or given.get("format") == "uint32"):
            return {key: at for at, key in enumerate(cls.first_columns)} | given
        return given

    @property
    def paths(self) -> list[Path | str | InMemory]:
        return self.path if isinstance(self.path, list) else [self.path] if self.path else []

    @field_validator("delimiter")
    @classmethod
    def _check_delimiter(cls, given: str) -> str:
        given = {"\\t": "\t", "tab": "\t", " ": "blanks"}.get(given, given)
        if given not in ("auto", "blanks") and (len(given.encode()) != 1 or given in '"\r\n'):
            raise ValueError("give one character, tab, or blanks for runs of spaces and tabs")
        return given

    @field_validator("charset")
    @classmethod
    def _check_charset(cls, given: str | None) -> str | None:
        try:
            return given and b"".decode(given) + codecs.lookup(given).name
        except LookupError:
            raise ValueError(f"{given!r} is not an encoding of text. Give one such as cp1252 or shift_jis") from None


class NumberRules(Section):
    """How numeric features are scaled, and how their missing values are filled. Set on a table or on one feature."""

    scale: Literal["none", "standard", "minmax", "log"] | None = None
    missing: Literal["error", "mean"] | Number | None = None

    @field_validator("missing", mode="before")
    @classmethod
    def _check_missing(cls, given: Any) -> Any:
        if given not in (None, "error", "mean") and not re.fullmatch(r"-?\d*\.?\d+(e[-+]?\d+)?", str(given)):
            raise ValueError(f"expected error, mean or a number, not {given!r}")
        return given


class Feature(Files, NumberRules):
    """One entry of `features`: a column or a range of columns in the same table, or a separate file keyed by id."""

    column: str | None = None
    id: str | None = None
    columns: Annotated[list[str], Listed] | None = None
    encoding: Literal["auto", "indices", "values", "number", "category", "date", "words", "text"] = "auto"
    model: str | None = None
    width: Annotated[Positive, AtMost(MOST_WIDTH)] | None = None
    withhold: bool | None = None
    separator: Separator | None = None

    first_columns = ("id",)

    @classmethod
    def spelled_out(cls, given: Any) -> Any:
        return {"column": given} if isinstance(given, str | int) else super().spelled_out(given)

    @property
    def is_json(self) -> bool:
        """Whether the path is a `.json` file, without `id` or `columns`, which would mean a table of JSON lines."""
        is_named_so = isinstance(self.path, Path | str) and re.search(r"(?i)\.json(\.\w{2,4})?$", str(self.path))
        return bool(is_named_so) and self.id is None and self.columns is None

    @property
    def text_model(self) -> str:
        """The model of `encoding: text`: a folder's absolute path, or a name on the Hugging Face Hub."""
        return self.model or TEXT_MODEL

    @field_validator("model")
    @classmethod
    def _resolve_folder(cls, given: str | None, info: ValidationInfo) -> str | None:
        if given is None:
            return None
        folder = input_path(given, info)
        return str(folder) if folder.is_dir() or not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", given) else given

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.column is None) == (self.path is None):
            raise ValueError("a feature is either a column's name or {path: FILE}")
        of_tables = ["id", "columns", *list(Files.model_fields)[1:]]
        for key in of_tables:
            if getattr(self, key) != Feature.model_fields[key].default and (self.is_json or not self.path):
                raise KeyProblem(key, "applies only to a table file of features. Remove it")
        if self.width is not None and not self.is_json and self.encoding not in ("words", "category"):
            raise KeyProblem("width", "applies only to a JSON file, and to the encodings words and category. Remove it")
        if self.model is not None and self.encoding != "text":
            raise KeyProblem("model", "goes with encoding: text. Add that, or remove this key")
        for key in ("separator", "scale", "missing") if self.encoding in ("words", "text") else ():
            if getattr(self, key) is not None:
                raise KeyProblem(key, f"does not apply to encoding: {self.encoding}. Remove it")
        if self.separator is not None and self.is_json:
            raise KeyProblem("separator", "applies only to columns. Remove it")
        encodings = ("indices", "values") if self.is_json else ("number", "category", "date", "words", "text")
        if self.encoding not in ("auto", *encodings):
            raise KeyProblem("encoding", f"is {' or '.join(encodings)} here")
        return self


class Table(Files):
    """The base class of the sections that describe a table whose columns have roles."""

    @property
    def named_columns(self) -> list[str]:
        """The names and ranges of all the columns that this section uses. The label columns come last."""
        keys = ("id", "source", "target", "relation", "weight", "time")
        named = [getattr(self, key, None) for key in keys] + [item.column for item in getattr(self, "features", ())]
        return [name for name in (*named, *getattr(self, "label_columns", ())) if name]

    @model_validator(mode="after")
    def _check_path(self) -> Self:
        if self.path is None and not isinstance(self, NodeTable) and not getattr(self, "query", None):
            raise KeyProblem("path", "is missing. Add it")
        return self


class RefersToNodes(Table):
    """A table whose rows refer to nodes by id."""

    unknown_ids: Literal["error", "drop"] = "error"


class Labelled(Table):
    """A table that can have labels and times."""

    label: Annotated[list[str], Listed] = []
    unlabelled: Annotated[list[str], Listed] = []
    label_separator: Separator | None = None
    time: str | None = None

    @property
    def label_columns(self) -> list[str]:
        return self.label or ["label"]

    def label_among(self, features: Sequence[Feature]) -> str | None:
        """Return the name of a label column that `features` also names, or None."""
        named = {name.strip().lower() for item in features for name in (item.column, *(item.columns or ())) if name}
        return next((name for name in self.label_columns if name.strip().lower() in named), None)


class NodeTable(Labelled, NumberRules):
    """The table of one node type. Without a `path`, the nodes are the ids that occur in the edges."""

    id: str = "id"
    features: Annotated[list[Feature], Listed] = []
    duplicates: Literal["error", "first", "last"] = "error"

    first_columns = ("id",)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if label := self.label_among(self.features):
            raise KeyProblem("features", f"the label {label!r} cannot also be a feature. Remove it")
        if any(item.withhold for item in self.features):
            raise KeyProblem("features", "withhold: true is for the features of edges. Leave this feature out instead")
        if self.path is None and (self.label or self.time or any(item.column for item in self.features)):
            raise KeyProblem("path", "is missing, and columns are named. Give the table that has them")
        return self


class EdgeTable(Labelled, RefersToNodes, NumberRules):
    """The table of one edge type, or of several if it has a `relation` column."""

    source: str = "source"
    target: str = "target"
    source_type: str | None = None
    target_type: str | None = None
    relation: str | None = None
    reverse: bool = False
    weight: str | None = None
    features: Annotated[list[Feature], Listed] = []

    first_columns = ("source", "target")

    @field_validator("features")
    @classmethod
    def _only_columns(cls, features: list[Feature]) -> list[Feature]:
        if any(item.path for item in features):
            raise ValueError("an edge's features are columns of its own table. Name those")
        return features


class LabelTable(Labelled, RefersToNodes):
    """`task.labels`: node labels in a table of their own. With a `time`, a node may have several rows."""

    id: str = "id"
    query: Query | None = None
    horizon: Duration | None = None

    first_columns = ("id", "label")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.query and self.path:
            raise KeyProblem("query", "there is a path already. Keep one of the two")
        return self


class SplitTable(RefersToNodes):
    """`graph.split.table`: a table that gives each node's split."""

    id: str = "id"

    first_columns = ("id",)


class PairTable(RefersToNodes):
    """A table of (source, target) pairs, such as `task.negatives.hard`."""

    source: str = "source"
    target: str = "target"

    first_columns = ("source", "target")
