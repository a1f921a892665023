"""The store's table of contents, and where its arrays lie. `docs/reference/formats.md` describes the format."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from raygnn.graph.format.dimensions import Dimensions
from raygnn.graph.format.schema import EdgeColumns, EdgeName, FeatureGroup, Features, TimeKind
from raygnn.spec.task import LabelType, first_task_for
from raygnn.storage import fingerprints

BUILDER = 3
"""The revision of the code that reads inputs and builds stores. Raise it with any change that gives an input another
store, such as a mended reader, so that cached stores are built again."""
MANIFEST = "manifest.json"
SPLITS = ("train", "val", "test", "other")
TARGETS = "targets"
KNOWN_LINKS, HARD_NEGATIVES = f"{TARGETS}/known.npy", f"{TARGETS}/hard.npy"
ARRAY_FILE = (
    r"nodes/\d+/(?:global_id\.npy|ids\.arrow)"
    r"|parts/\d+/nodes/\d+/(?:input_id|x|x_indptr|x_column|x_value)\.npy"
    r"|parts/\d+/edges/\d+/(?:indptr|source|edge_id|degree|time|weight|edge_attr)\.npy"
    r"|targets/(?:(?:train|val|test|other)/(?:row|node|y|target|relation|x|time)|known|hard)\.npy"
)
"""A pattern for the name of every array that any store has had. raygnn removes no other files from a store's folder."""

Stamp = tuple[int, int, int]
"""A file's inode, size and modification time."""


@dataclass(frozen=True)
class NodeType:
    name: str
    offsets: list[int]
    """Partition p owns the global ids from `offsets[p]` up to `offsets[p + 1]`."""
    features: Features
    has_ids: bool

    @property
    def count(self) -> int:
        return self.offsets[-1]


@dataclass(frozen=True)
class EdgeType:
    name: str
    source_type: int
    target_type: int
    counts: list[int]
    """Per partition. An edge lives with its target."""
    cut: int
    reverse: int | None
    """The edge type in which the same edge id is the reverse edge."""
    columns: EdgeColumns = field(default_factory=EdgeColumns)
    table: str = ""


@dataclass(frozen=True)
class TargetEdges:
    """Lists run over the relations that seeds may be of."""

    types: list[int]
    target_type: int
    features: list[FeatureGroup]
    """What a seed knows of its own edge."""
    mirrors: list[list[int]]
    """For links: the other edge types that hold the same pairs."""
    symmetric: list[bool]
    has_hard_negatives: bool = False


@dataclass(frozen=True)
class Targets:
    node_type: int
    """Of the seeds, or of their edges' sources."""
    classes: list[str] | list[int] | list[bool]
    """Or the names of the numbers that are predicted."""
    counts: dict[str, list[int]]
    """Per split, then per partition."""
    kind: LabelType = "class"
    edges: TargetEdges | None = None
    time: TimeKind | None = None
    transform: str | None = None
    mean: list[float] = field(default_factory=list)
    scale: list[float] = field(default_factory=list)
    """Over the training rows: each class's share of them, or each number's mean and standard deviation."""
    can_rank: bool = True
    """Candidates are embedded as of a split's first link, which says nothing where splits are mixed in time."""

    def size(self, split: str) -> int:
        return sum(self.counts[split])

    @property
    def task(self) -> str:
        """The name of the standard task for these labels. Any task that takes the same labels can use the store."""
        return first_task_for(self.kind, on_edges=self.edges is not None)

    @property
    def holds_out_edges(self) -> bool:
        """Whether the seeds are links, which have no labels, and are not in the graph if they are held out."""
        return self.kind == "link"

    @property
    def has_numeric_labels(self) -> bool:
        return self.kind == "number"

    @property
    def node_types(self) -> list[int]:
        """Those whose outputs the task needs."""
        return list(dict.fromkeys([self.node_type, *([self.edges.target_type] if self.edges else [])]))


@dataclass(frozen=True)
class Manifest:
    fingerprint: str
    """Of the input and of how it is stored, whatever the number of partitions."""
    node_types: list[NodeType]
    edge_types: list[EdgeType]
    targets: Targets
    files: dict[str, int]
    """The size of each file."""
    notes: list[str]
    checksums: dict[str, str] = field(default_factory=dict)
    """The XXH3-128 hash of each file, where it is known."""
    builder: int = BUILDER
    conventions: dict[str, Any] = field(default_factory=dict)
    """The keys of `graph` that decided what the input meant. A later graph for a model of this store takes them."""
    folder: str = ""
    """The subfolder that has the files, if they are not beside the manifest."""
    stamps: dict[str, Stamp] = field(default_factory=dict, compare=False)
    """Each file's, from when a job opened the store on a disk. They are not stored."""

    @property
    def assignment(self) -> str:
        """A hash of which node is where, for an open store. State that is saved by position is checked against it."""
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
    def is_timed(self) -> bool:
        """Whether what a seed may see depends on its time."""
        return bool(self.targets.time) and any(each.columns.time for each in self.edge_types)

    def loads(self) -> dict[str, list[int]]:
        """Return what is balanced, per partition."""
        parts = range(self.partitions)
        return {
            "nodes": [sum(t.offsets[p + 1] - t.offsets[p] for t in self.node_types) for p in parts],
            "edges": [sum(t.counts[p] for t in self.edge_types) for p in parts],
            "seeds": self.targets.counts["train"],
        }

    def files_in(self, folder: str) -> dict[str, int]:
        return {name: size for name, size in self.files.items() if name.startswith(f"{folder}/")}

    def partition_files(self, partition: int) -> dict[str, int]:
        """The files that training reads, with their sizes."""
        files = self.files_in(part_folder(partition))
        return {name: size for name, size in files.items() if not name.endswith("/edge_id.npy")}

    def structure_files(self, partition: int) -> dict[str, int]:
        """Those of them that sampling reads: all but the features."""
        files = self.partition_files(partition)
        return {name: size for name, size in files.items() if not name.rpartition("/")[2].startswith("x")}

    def seed_files(self) -> dict[str, int]:
        """Those that every node with a trainer needs. Links are also drawn and ranked by input id."""
        numbering = map(global_id_file, self.targets.node_types if self.targets.edges else ())
        files = self.files_in(TARGETS) | {name: self.files[name] for name in numbering}
        return {name: size for name, size in files.items() if not name.endswith("/row.npy")}

    def id_files(self, node_types: Sequence[int] | None = None) -> set[str]:
        """Those that lead from the rows of a split to the user's ids, and back. Or only the ids of some types."""
        arrays = ("row", "node", "target", "relation", "time") if node_types is None else ()
        types = self.targets.node_types if node_types is None else node_types
        seeds = (target_file(split, array) for split in SPLITS for array in arrays)
        return self.files.keys() & {*seeds, *map(global_id_file, types), *map(user_id_file, types)}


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
