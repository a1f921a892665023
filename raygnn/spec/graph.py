"""The `graph` section: where the graph comes from, and how it is split and partitioned."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from raygnn.spec.fields import (
    Count,
    CountOrAuto,
    InputLocation,
    InputPath,
    KeyProblem,
    Listed,
    Number,
    Section,
    Seed,
    Share,
    input_path,
)

MOST_PARTITIONS = 4096


class Feature(Section):
    """A column of the node table, or a file of features keyed by id."""

    column: str | None = None
    path: InputPath | None = None
    id: str | None = None
    columns: Annotated[list[str], Listed] | None = None
    encoding: Literal["auto", "indices", "values", "number", "category"] = "auto"
    width: Count | None = None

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
        encodings = ("indices", "values") if self.is_json else ("number", "category")
        if self.encoding not in ("auto", *encodings):
            raise KeyProblem("encoding", f"is {' or '.join(encodings)} here")
        return self


class Table(Section):
    path: InputPath

    @classmethod
    def spelled_out(cls, given: Any) -> Any:
        return given if isinstance(given, dict | Section) else {"path": given}


class NodeTable(Table):
    id: str = "id"
    label: str = "label"
    unlabelled: Annotated[list[str], Listed] = []
    features: Annotated[list[Feature], Listed] = []

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.features:
            raise KeyProblem("features", "name at least one column, or a file as {path: FILE}")
        named = [name for item in self.features for name in (item.column, *(item.columns or ())) if name]
        if self.label.strip().lower() in [name.strip().lower() for name in named]:
            raise KeyProblem("features", f"the label {self.label!r} cannot also be a feature. Remove it")
        return self


class EdgeTable(Table):
    source: str = "source"
    target: str = "target"


class PygDataset(Section):
    dataset: str
    args: dict[str, Any] = {}
    transforms: Annotated[list[str | dict[str, dict[str, Any]]], Listed] = []

    @field_validator("args")
    @classmethod
    def _resolve_root(cls, args: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        return {**args, "root": str(input_path(args["root"], info))} if "root" in args else args


class Synthetic(Section):
    nodes: Count = 20_000
    degree: Annotated[Number, Field(ge=0)] = 48
    features: Count = 100
    classes: Annotated[Count, Field(ge=2)] = 47
    communities: Count | None = None
    mixing: Share = 0.15
    signal: Annotated[Number, Field(ge=0)] = 0.12
    seed: Seed = 0


class Split(Section):
    """Fractions of the labelled nodes, or a column that names each node's split."""

    train: Share | None = None
    val: Share | None = None
    test: Share | None = None
    seed: Seed = 0
    column: str | None = None

    @classmethod
    def spelled_out(cls, given: Any) -> Any:
        return {"column": given} if isinstance(given, str) else given

    @property
    def fractions(self) -> tuple[float, float, float]:
        val, test = self.val or 0.0, self.test or 0.0
        return (1 - val - test if self.train is None else self.train), val, test

    @model_validator(mode="after")
    def _check(self) -> Self:
        given = [share for share in (self.train, self.val, self.test) if share is not None]
        if bool(given) == (self.column is not None):
            raise ValueError("give either fractions (train, val, test) or a column")
        if sum(given) > 1 + 1e-9:
            raise ValueError(f"the fractions add up to {sum(given):g}. They may add up to 1 at most")
        if self.fractions[0] <= 1e-12:
            raise ValueError("these fractions leave no training nodes. Raise train")
        return self


class Graph(Section):
    nodes: NodeTable | None = None
    edges: EdgeTable | None = None
    pyg: PygDataset | None = None
    arrays: InputPath | None = None
    ogb: InputPath | None = None
    synthetic: Synthetic | None = None
    store: InputLocation | None = None
    undirected: bool = False
    split: Split | None = None
    feature_dtype: Literal["fp32", "fp16", "bf16"] = "fp32"
    partitioner: Literal["mincut", "hash"] = "mincut"
    partitions: CountOrAuto = "auto"
    cache_dir: InputLocation | None = None
    reads_labels: ClassVar[bool] = True

    @model_validator(mode="after")
    def _check(self, info: ValidationInfo) -> Self:
        if (self.nodes is None) != (self.edges is None):
            raise KeyProblem("edges" if self.nodes else "nodes", "is missing. Tables need nodes and edges")
        sources = [key for key in ("nodes", "pyg", "arrays", "ogb", "synthetic", "store") if getattr(self, key)]
        if (info.context or {}).get("graph_in_memory"):
            if sources:
                raise KeyProblem(sources[0], "the graph is already given as a Data object. Remove this key")
        elif not sources:
            raise ValueError("say where the graph is, with nodes and edges, pyg, arrays, ogb, synthetic or store")
        if len(sources) > 1:
            raise KeyProblem(sources[1], f"the graph already comes from {sources[0]}. Keep one of the two")
        for key in ("split", "undirected", "feature_dtype", "partitioner") if self.store else ():
            if getattr(self, key) != Graph.model_fields[key].default:
                raise KeyProblem(key, "was fixed when the store was written. Remove it, or partition again")
        if self.split and self.split.column and not self.nodes:
            raise KeyProblem("split", "a split column needs a node table. Give fractions instead")
        if self.partitions != "auto" and self.partitions > MOST_PARTITIONS:
            raise KeyProblem("partitions", f"may be {MOST_PARTITIONS} at most")
        return self


class UnlabelledGraph(Graph):
    """One that is only predicted on."""

    reads_labels: ClassVar[bool] = False
