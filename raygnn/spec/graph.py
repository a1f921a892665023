"""The `graph` section: where the graph comes from, and how it is split and partitioned."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from raygnn.spec.database import Database
from raygnn.spec.errors import suggest
from raygnn.spec.fields import (
    AtMost,
    CountOrAuto,
    InputLocation,
    InputPath,
    KeyProblem,
    Listed,
    Moment,
    Number,
    Positive,
    Section,
    Seed,
    Share,
    Whole,
    input_path,
    seconds,
)
from raygnn.spec.tables import EdgeTable, NodeTable, SplitTable

MOST_PARTITIONS, MOST_CLASSES = 4096, 100_000
NODE_TYPE, EDGE_TYPE = "node", "to"  # The type names of a homogeneous graph.
RelationLayout = Literal["auto", "column", "types"]

_TypeName = Annotated[str, Field(min_length=1, max_length=200)]
_FIXED_IN_A_STORE = (
    "undirected",
    "merge_repeats",
    "relations",
    "feature_dtype",
    "partitioner",
    "keep_partitions",
)
_SYNTHETIC_PRODUCTS = ("nodes", "degree", 10**11), ("nodes", "features", 10**11), ("classes", "features", 10**8)


class PygDataset(Section):
    """`graph.pyg`: a PyG dataset, with its constructor's arguments and its transforms."""

    dataset: str
    args: dict[str, Any] = {}
    transforms: Annotated[list[str | dict[str, dict[str, Any]]], Listed] = []

    @field_validator("args")
    @classmethod
    def _resolve_root(cls, args: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        return {**args, "root": str(input_path(args["root"], info))} if "root" in args else args


class Synthetic(Section):
    """`graph.synthetic`: the parameters of a generated graph."""

    nodes: Annotated[Positive, AtMost(500_000_000)] = 20_000
    degree: Annotated[Number, Field(ge=0), AtMost(100_000)] = 48
    features: Annotated[Positive, AtMost(100_000)] = 100
    classes: Annotated[Whole, Field(ge=2), AtMost(MOST_CLASSES)] = 47
    communities: Annotated[Positive, AtMost(10_000_000)] | None = None
    mixing: Share = 0.15
    signal: Annotated[Number, Field(ge=0)] = 0.12
    seed: Seed = 0

    @model_validator(mode="after")
    def _check(self) -> Self:
        for rows, columns, limit in _SYNTHETIC_PRODUCTS:
            if getattr(self, rows) * getattr(self, columns) > limit:
                raise ValueError(f"{rows} times {columns} may be {limit:,} at most. Lower one of them")
        return self


class Split(Section):
    """`graph.split`: fractions of the labelled rows, the times at which splits begin, or a column of split names."""

    train: Share | None = None
    val: Share | None = None
    test: Share | None = None
    seed: Seed = 0
    by: Literal["auto", "random", "time"] = "auto"
    val_from: Moment | None = None
    test_from: Moment | None = None
    column: str | None = None
    table: SplitTable | None = None

    @classmethod
    def spelled_out(cls, given: Any) -> Any:
        return {"column": given} if isinstance(given, str) else given

    @property
    def fractions(self) -> tuple[float, float, float]:
        val, test = self.val or 0.0, self.test or 0.0
        return (1 - val - test if self.train is None else self.train), val, test

    @property
    def starts(self) -> list[float] | None:
        """The times at which the validation and test splits begin, or None if neither is given."""
        if self.val_from is None and self.test_from is None:
            return None
        test = float("inf") if self.test_from is None else seconds(self.test_from)
        return [test if self.val_from is None else seconds(self.val_from), test]

    @model_validator(mode="after")
    def _check(self) -> Self:
        given = [share for share in (self.train, self.val, self.test) if share is not None]
        has_fractions = bool(given) and (self.column is None or given != [self.val] or self.val == 0)
        if has_fractions + (self.column is not None) + (self.starts is not None) != 1:
            raise ValueError(
                "give either fractions (train, val, test), times (val_from, test_from) or a column. Beside a column, "
                "val takes a share of the training rows"
            )
        if self.table and self.column is None:
            raise KeyProblem("table", "goes with column, which names the one of its columns that has the splits")
        if not given and self.by not in ("auto", "time" if self.starts else "auto"):
            raise KeyProblem("by", "goes with fractions. Remove it")
        if self.starts and self.starts[0] > self.starts[1]:
            raise KeyProblem("val_from", "is after test_from. Validation comes first")
        if sum(given) > 1 + 1e-9:
            raise ValueError(f"the fractions add up to {sum(given):g}. They may add up to 1 at most")
        if self.fractions[0] <= 1e-12:
            raise ValueError("these fractions leave nothing to train on. Raise train")
        return self


class Graph(Section):
    """The `graph` section. It names one source: tables, `database`, `pyg`, `arrays`, `ogb`, `synthetic` or `store`.

    A graph that is passed in Python as a `Data` object needs none.
    """

    nodes: NodeTable | None = None
    edges: EdgeTable | None = None
    node_types: dict[_TypeName, NodeTable] | None = None
    edge_types: dict[_TypeName, EdgeTable] | None = None
    database: Database | None = None
    pyg: PygDataset | None = None
    arrays: InputPath | None = None
    ogb: InputPath | None = None
    synthetic: Synthetic | None = None
    store: InputLocation | None = None
    undirected: bool | None = None
    merge_repeats: Literal["sum", "first"] = "sum"
    relations: RelationLayout = "auto"
    ignore: Annotated[list[str], Listed] = []
    withhold: bool = True
    static: bool = False
    split: Split | None = None
    feature_dtype: Literal["fp32", "fp16", "bf16"] = "fp32"
    partitioner: Literal["mincut", "hash"] = "mincut"
    partitions: Annotated[CountOrAuto, AtMost(MOST_PARTITIONS)] = "auto"
    keep_partitions: bool = False
    cache_dir: InputLocation | None = None

    @property
    def has_tables(self) -> bool:
        """Whether the graph is read from tables, by themselves or in a database."""
        return bool(self.edge_tables or self.database)

    @property
    def edge_tables(self) -> dict[str, EdgeTable]:
        """The edge tables by name, with `source_type` and `target_type` filled in."""
        tables = {EDGE_TYPE: self.edges} if self.edges else self.edge_types or {}
        only = next(iter(self.node_types or ()), NODE_TYPE)
        return {
            name: table.model_copy(
                update={"source_type": table.source_type or only, "target_type": table.target_type or only}
            )
            for name, table in tables.items()
        }

    @property
    def node_tables(self) -> dict[str, NodeTable]:
        """The node tables by node type. If the job gives none, each type at an edge's end gets one without a path."""
        if self.nodes or self.node_types:
            return {NODE_TYPE: self.nodes} if self.nodes else self.node_types or {}
        ends = (end for table in self.edge_tables.values() for end in (table.source_type, table.target_type))
        return {str(end): NodeTable() for end in ends}

    def ignores(self, name: str) -> bool:
        """Whether `graph.ignore` lists a column or array, which is then never used just because of its name."""
        return "*" in self.ignore or name.strip().lower() in (each.strip().lower() for each in self.ignore)

    def node_key(self, name: str) -> str:
        """Return the dotted key of a node type's table, for messages."""
        return f"graph.node_types.{name}" if self.node_types or name != NODE_TYPE else "graph.nodes"

    def edge_key(self, name: str) -> str:
        """Return the dotted key of an edge table, for messages."""
        return "graph.edges" if self.edges else f"graph.edge_types.{name}"

    def _check_tables(self) -> None:
        for one, many in (("nodes", "node_types"), ("edges", "edge_types")):
            if getattr(self, one) and getattr(self, many):
                raise KeyProblem(many, f"there is {one} already. Keep one of the two")
        if (self.nodes or self.node_types) and not self.edge_tables:
            raise KeyProblem("edges" if self.nodes else "edge_types", "is missing. A graph needs edges")
        for name, table in ({EDGE_TYPE: self.edges} if self.edges else self.edge_types or {}).items():
            for end in ("source_type", "target_type"):
                key, given = f"{self.edge_key(name).removeprefix('graph.')}.{end}", getattr(table, end)
                if given is None and len(self.node_tables) > 1:
                    raise KeyProblem(key, f"is missing. {suggest('', self.node_types or self.node_tables)}")
                if given is not None and given not in self.node_tables:
                    raise KeyProblem(
                        key,
                        f"there is no node type {given!r}. {suggest(given, self.node_tables)} One that has no table "
                        f"is written as {given}: {{}} under node_types",
                    )

    @model_validator(mode="after")
    def _check(self, info: ValidationInfo) -> Self:
        self._check_tables()
        keys = "edges", "edge_types", "database", "pyg", "arrays", "ogb", "synthetic", "store"
        sources = [key for key in keys if getattr(self, key)]
        if (info.context or {}).get("graph_in_memory"):
            if sources:
                raise KeyProblem(sources[0], "the graph is already given as a Data object. Remove this key")
        elif not sources:
            raise ValueError(
                "say where the graph is, with nodes and edges, database, pyg, arrays, ogb, synthetic or store"
            )
        if len(sources) > 1:
            raise KeyProblem(sources[1], f"the graph already comes from {sources[0]}. Keep one of the two")
        for key in _FIXED_IN_A_STORE if self.store else ():
            if getattr(self, key) != Graph.model_fields[key].default and (key != "undirected" or self.undirected):
                raise KeyProblem(key, "was fixed when the store was written. Remove it, or partition again")
        if (
            self.split
            and self.split.column
            and (self.ogb or self.synthetic or (self.split.table and not (self.has_tables or self.store)))
        ):
            raise KeyProblem("split", "a split column needs a table. Give fractions instead")
        if self.database and self.undirected is not None:
            raise KeyProblem("undirected", "a database's foreign keys are edges in both directions. Remove this key")
        if self.database and self.database.freeze and not (self.split and self.split.test_from is not None):
            raise KeyProblem("database.freeze", "needs the time at which testing starts. Set graph.split.test_from")
        if self.keep_partitions and self.partitioner == "hash":
            raise KeyProblem("keep_partitions", "needs the mincut partitioner. Remove one of the two keys")
        return self
