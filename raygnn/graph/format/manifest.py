"""A store's manifest, and the paths of its arrays. `docs/reference/formats.md` describes the format."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from raygnn.graph.format.dimensions import Dimensions
from raygnn.graph.format.schema import EdgeColumns, EdgeName, FeatureGroup, Features, TimeKind
from raygnn.spec.task import LabelType, first_task_for
from raygnn.storage import fingerprints

BUILDER = 6
"""The revision of the code that reads inputs and builds stores.

Increase it with any change that turns the same input into a different store, such as a fix to a reader, so that cached
stores are rebuilt.
"""
MANIFEST = "manifest.json"
SPLITS = ("train", "val", "test", "other")
TARGETS = "targets"
KNOWN_LINKS, HARD_NEGATIVES = f"{TARGETS}/known.npy", f"{TARGETS}/hard.npy"
ARRAY_FILE = (
    r"nodes/\d+/(?:global_id\.npy|ids\.arrow)"
    r"|parts/\d+/nodes/\d+/(?:input_id|x|x_indptr|x_column|x_value)\.npy"
    r"|parts/\d+/edges/\d+/(?:indptr|source|edge_id|degree|time|weight|edge_attr|relation)\.npy"
    r"|targets/(?:(?:train|val|test|other)/(?:row|node|y|target|relation|x|time)|known|hard)\.npy"
)
"""Matches the path of every array file in any version of the store. raygnn deletes no other file as an array."""

Stamp = tuple[int, int, int]
"""A file's inode, size and modification time."""


@dataclass(frozen=True)
class NodeType:
    """A stored node type. Its *global ids* number its nodes partition by partition."""

    name: str
    offsets: list[int]
    """Partition p owns the global ids from `offsets[p]` up to `offsets[p + 1]`."""
    features: Features
    has_ids: bool
    """Whether the store has a file of the user's own ids. If not, those are the input ids."""

    @property
    def count(self) -> int:
        return self.offsets[-1]


@dataclass(frozen=True)
class EdgeType:
    """A stored edge type. `source_type` and `target_type` are indices into `Manifest.node_types`."""

    name: str
    source_type: int
    target_type: int
    counts: list[int]
    """The number of edges in each partition. An edge is stored in the partition of its target."""
    cut: int
    """The number of edges whose source and target are in different partitions."""
    reverse: int | None
    """The edge type in which the same edge id is the reverse edge."""
    columns: EdgeColumns = field(default_factory=EdgeColumns)
    table: str = ""


@dataclass(frozen=True)
class TargetEdges:
    """The relations that an edge-level task predicts: some edge types, or some of one type's relation column.

    A seed's `relation` is an index into them, and so into `mirrors` and `symmetric`.
    """

    types: list[int]
    target_type: int
    features: list[FeatureGroup]
    """The features of a seed edge that the model may use to predict that edge."""
    mirrors: list[list[int]]
    """For link prediction, the other edge types that hold the same node pairs."""
    symmetric: list[bool]
    has_hard_negatives: bool = False
    relations: list[int] = field(default_factory=list)
    """If the one of `types` has a relation column: each predicted relation's value in it."""
    mirror_relations: list[list[int]] = field(default_factory=list)
    """If some of `mirrors` have a relation column: for each entry, the value in it that holds the pairs, or else 0."""
    keeps_held_out: bool = False
    """Whether held-out links are among the edges (`task.history: all`). No training link is then later than any."""
    repeats: bool = False
    """Whether links with times recur between the same two nodes, so that a known target is still a possible one."""

    @property
    def relation_count(self) -> int:
        return len(self.relations or self.types)

    def place(self, relation: int) -> tuple[int, int]:
        """Return the edge type that stores a predicted relation, and its value in the type's relation column, or 0."""
        return (self.types[0], self.relations[relation]) if self.relations else (self.types[relation], 0)

    def places(self, relation: int) -> list[tuple[int, int]]:
        """Return the `place` of a predicted relation, and those of its mirrors."""
        mirrors = self.mirrors[relation]
        values = self.mirror_relations[relation] if self.mirror_relations else [0] * len(mirrors)
        return [self.place(relation), *zip(mirrors, values, strict=True)]


@dataclass(frozen=True)
class Targets:
    """What a store's task predicts: the kind of seeds and labels, and the size of each split."""

    node_type: int
    """The type of the seed nodes, or of the seed edges' sources."""
    classes: list[str] | list[int] | list[bool]
    """The class labels. For regression, the names of the predicted values."""
    counts: dict[str, list[int]]
    """The number of seeds in each split and partition."""
    kind: LabelType = "class"
    edges: TargetEdges | None = None
    time: TimeKind | None = None
    transform: str | None = None
    mean: list[float] = field(default_factory=list)
    """Over the training rows: each class's frequency, or for regression each value's mean."""
    scale: list[float] = field(default_factory=list)
    """For regression, each value's standard deviation over the training rows."""
    can_rank: bool = True
    """Whether ranking metrics are meaningful.

    Candidates are embedded as of a split's first link, which is useless if the splits overlap in time.
    """
    age_range: list[float] = field(default_factory=list)
    """The shortest and the longest age of an edge that its encoding tells apart. Empty unless sampling is temporal."""
    horizon: float = 0.0
    """How long after its time a label becomes known, in the times' own units or in seconds. 0 if that is not stated."""
    frozen_at: list[float] = field(default_factory=list)
    """If the graph is a frozen database, the time at which it ends, as a number."""
    has_label_times: bool = False
    """Whether the seeds are nodes at the times of their labels. A node's own time is then no seed's."""

    def size(self, split: str) -> int:
        return sum(self.counts[split])

    @property
    def task(self) -> str:
        """The name of the standard task for these labels. Any task that takes the same labels can use the store."""
        return first_task_for(self.kind, on_edges=self.edges is not None)

    @property
    def holds_out_edges(self) -> bool:
        """Whether this is link prediction: seeds have no labels, and held-out ones are removed from the graph."""
        return self.kind == "link"

    @property
    def history(self) -> str:
        """The `task.history` that the store was written for."""
        return "all" if self.edges and self.edges.keeps_held_out else "train"

    @property
    def has_numeric_labels(self) -> bool:
        return self.kind == "number"

    @property
    def node_types(self) -> list[int]:
        """The node types whose model outputs the task needs."""
        return list(dict.fromkeys([self.node_type, *([self.edges.target_type] if self.edges else [])]))


@dataclass(frozen=True)
class Manifest:
    """The description of a store: its node and edge types, its targets and its files."""

    fingerprint: str
    """A hash of the input and the settings that shape the store, except the number of partitions."""
    node_types: list[NodeType]
    edge_types: list[EdgeType]
    targets: Targets
    files: dict[str, int]
    """The size of each file."""
    notes: list[str]
    """What the user should be told about how the input was read."""
    checksums: dict[str, str] = field(default_factory=dict)
    """The XXH3-128 hash of each file, where it is known."""
    builder: int = BUILDER
    conventions: dict[str, Any] = field(default_factory=dict)
    """The `graph` settings that decided how the input was read. See `sources/conventions.py`."""
    folder: str = ""
    """The subfolder that has the files, if they are not beside the manifest."""
    time_range: list[float] = field(default_factory=list)
    """The stored times of the first and the last edge, if any has a time."""
    stamps: dict[str, Stamp] = field(default_factory=dict, compare=False)
    """Each file's `Stamp` when a job opened the store on a disk. This field is not saved."""

    @property
    def assignment(self) -> str:
        """A hash of an open store's partition assignment. State that is saved by global id is checked against it."""
        return fingerprints.of_value(
            [[each.offsets, self.checksums[global_id_file(index)]] for index, each in enumerate(self.node_types)]
        )

    def path_of(self, name: str) -> str:
        """Return where a file is within the store's folder."""
        return f"{self.folder}/{name}" if self.folder else name

    @property
    def partitions(self) -> int:
        return len(self.node_types[0].offsets) - 1

    @property
    def nodes(self) -> int:
        return sum(node_type.count for node_type in self.node_types)

    @property
    def edges(self) -> int:
        return sum(sum(edge_type.counts) for edge_type in self.edge_types)

    @property
    def cut(self) -> int:
        return sum(edge_type.cut for edge_type in self.edge_types)

    @property
    def dimensions(self) -> Dimensions:
        nodes = [(each.name, each.count, each.features) for each in self.node_types]
        edges, targets = [(sum(each.counts), each.columns) for each in self.edge_types], self.targets
        return Dimensions.of(nodes, edges, len(targets.classes), sum(map(targets.size, SPLITS)), bool(targets.time))

    @property
    def edge_names(self) -> list[EdgeName]:
        names = [each.name for each in self.node_types]
        return [EdgeName(names[t.source_type], t.name, names[t.target_type], t.table) for t in self.edge_types]

    @property
    def relation_names(self) -> list[list[EdgeName]]:
        """For each edge type: a name for each value of its relation column, or only its own name."""
        return [n.of_relations(t.columns.relations) for n, t in zip(self.edge_names, self.edge_types, strict=True)]

    @property
    def target_relations(self) -> list[EdgeName]:
        """The names of the relations that the task predicts, by a seed's `relation`."""
        edges, names = self.targets.edges, self.relation_names
        return [names[at][value] for at, value in map(edges.place, range(edges.relation_count))] if edges else []

    @property
    def is_timed(self) -> bool:
        """Whether sampling is temporal: both the seeds and some edges have times."""
        return bool(self.targets.time) and any(each.columns.time for each in self.edge_types)

    def loads(self) -> dict[str, list[int]]:
        """Return the counts that partitioning balances, for each partition: nodes, edges and training seeds."""
        parts = range(self.partitions)
        return {
            "nodes": [sum(t.offsets[p + 1] - t.offsets[p] for t in self.node_types) for p in parts],
            "edges": [sum(t.counts[p] for t in self.edge_types) for p in parts],
            "seeds": self.targets.counts["train"],
        }

    def files_in(self, folder: str) -> dict[str, int]:
        return {name: size for name, size in self.files.items() if name.startswith(f"{folder}/")}

    def partition_files(self, partition: int) -> dict[str, int]:
        """Return the files of a partition that training reads, with their sizes.

        The known links are one file for all partitions. Each reads only the part whose sources it owns.
        """
        files = self.files_in(part_folder(partition))
        files |= {KNOWN_LINKS: self.files[KNOWN_LINKS]} if KNOWN_LINKS in self.files else {}
        return {name: size for name, size in files.items() if not name.endswith("/edge_id.npy")}

    def structure_files(self, partition: int) -> dict[str, int]:
        """Return the files of a partition that neighbours are sampled from: no node features, and no known links."""
        files = self.partition_files(partition).items()
        return {name: size for name, size in files if name != KNOWN_LINKS and "/x" not in name}

    def seed_files(self) -> dict[str, int]:
        """Return the files that every machine with a trainer needs to read its seeds.

        Tasks on edges also need the global ids, since candidate targets are drawn and ranked by input id.
        """
        numbering = map(global_id_file, self.targets.node_types if self.targets.edges else ())
        files = self.files_in(TARGETS) | {name: self.files[name] for name in numbering}
        return {name: size for name, size in files.items() if not name.endswith("/row.npy") and name != KNOWN_LINKS}

    def id_files(self, node_types: Sequence[int] | None = None) -> set[str]:
        """Return the files that map between split rows and the user's ids, or only the id files of `node_types`."""
        arrays = ("row", "node", "target", "relation", "time") if node_types is None else ()
        types = self.targets.node_types if node_types is None else node_types
        seeds = (target_file(split, array) for split in SPLITS for array in arrays)
        inputs = (node_file(partition, each, "input_id") for partition in range(self.partitions) for each in types)
        return self.files.keys() & {*seeds, *inputs, *map(global_id_file, types), *map(user_id_file, types)}


def part_folder(partition: int) -> str:
    return f"parts/{partition}"


def node_file(partition: int, node_type: int, array: str) -> str:
    return f"{part_folder(partition)}/nodes/{node_type}/{array}.npy"


def edge_file(partition: int, edge_type: int, array: str) -> str:
    return f"{part_folder(partition)}/edges/{edge_type}/{array}.npy"


def target_file(split: str, array: str) -> str:
    return f"{TARGETS}/{split}/{array}.npy"


def global_id_file(node_type: int) -> str:
    return f"nodes/{node_type}/global_id.npy"


def user_id_file(node_type: int) -> str:
    return f"nodes/{node_type}/ids.arrow"
