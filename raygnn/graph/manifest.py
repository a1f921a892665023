"""The store's table of contents, and where its arrays lie. `docs/formats.md` describes the format."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Literal

from raygnn.spec.errors import InputError
from raygnn.storage import records
from raygnn.storage.folders import Folder, Location, open_folder

STORE_FORMAT, STORE_VERSION = "raygnn-store", 1
MANIFEST = "manifest.json"
SPLITS = ("train", "val", "test", "other")
TARGETS = "targets"

FeatureDtype = Literal["float32", "float16", "bfloat16"]
FEATURE_DTYPES: dict[str, FeatureDtype] = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


@dataclass(frozen=True)
class FeatureGroup:
    """Neighbouring columns of the feature matrix that come from one column or file of the input."""

    name: str
    width: int
    categories: list[str] | None = None
    """For a one-hot group, the value that each column stands for."""


@dataclass(frozen=True)
class Features:
    groups: list[FeatureGroup]
    dtype: FeatureDtype
    layout: Literal["dense", "sparse"]
    entries: int
    """The number of values that are not zero."""

    @property
    def width(self) -> int:
        return sum(group.width for group in self.groups)

    @property
    def array_dtype(self) -> str:
        """NumPy has no bfloat16, so a file holds its bits."""
        return "uint16" if self.dtype == "bfloat16" else self.dtype

    @property
    def value_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2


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


@dataclass(frozen=True)
class Targets:
    node_type: int
    classes: list[str] | list[int] | list[bool]
    counts: dict[str, list[int]]
    """Per split, then per partition."""

    def size(self, split: str) -> int:
        return sum(self.counts[split])


@dataclass(frozen=True)
class Dimensions:
    """What is known of a graph before it is partitioned."""

    nodes: int
    edges: int
    features: int
    classes: int
    row_bytes: float
    """Of a node's features as they are stored, on average."""
    sparse: bool = False

    @classmethod
    def of(cls, nodes: Sequence[tuple[int, Features]], edges: int, classes: int) -> "Dimensions":
        """`nodes` has each type's count and features."""
        count = sum(count for count, _ in nodes)
        stored = sum(8 * (n + x.entries) if x.layout == "sparse" else x.value_bytes * n * x.width for n, x in nodes)
        sparse = all(features.layout == "sparse" for _, features in nodes)
        return cls(count, edges, max(features.width for _, features in nodes), classes, stored / count, sparse)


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
        nodes = [(node_type.count, node_type.features) for node_type in self.node_types]
        return Dimensions.of(nodes, self.edges, len(self.targets.classes))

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

    def id_files(self) -> set[str]:
        """Those that lead from the rows of a split to the user's ids, and back."""
        node_type = self.targets.node_type
        nodes = (target_file(split, "node") for split in SPLITS)
        return self.files.keys() & {*nodes, global_id_file(node_type), user_id_file(node_type)}

    def encode(self) -> bytes:
        return records.encode({"format": STORE_FORMAT, "version": STORE_VERSION, **asdict(self)})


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


def holds_store(folder: Folder) -> bool:
    """Tell whether `folder` has a store's manifest, whatever state its other files are in."""
    try:
        return records.decode(folder.read(MANIFEST), STORE_FORMAT) is not None
    except FileNotFoundError:
        return False


def read_manifest(store: Location) -> Manifest:
    """Read a store's manifest, and check that every file it lists is there at its size."""
    folder = open_folder(store)
    with folder.first_contact():
        return _read_manifest(folder)


def find_manifest(folder: Folder) -> Manifest | None:
    """Return None where there is no whole store. A failure to look is an `OSError`."""
    with suppress(InputError):
        return _read_manifest(folder)
    return None


def _read_manifest(store: Folder) -> Manifest:
    from pydantic import TypeAdapter  # Actors get their manifest from the driver, and skip this import.

    remedy = "Write it again with raygnn partition"
    try:
        values = records.decode(store.read(MANIFEST), STORE_FORMAT)
    except FileNotFoundError:
        raise InputError(f"{store} is not a store: it has no {MANIFEST}. Give what raygnn partition wrote") from None
    if values is None:
        raise InputError(f"{store / MANIFEST} is not the manifest of a raygnn store. {remedy}")
    records.check_version(store, values, STORE_VERSION)
    try:
        manifest = TypeAdapter(Manifest).validate_python(values)
    except ValueError:
        raise InputError(f"{store / MANIFEST} is damaged. {remedy}") from None
    sizes = store.sizes()
    for name, size in manifest.files.items():
        if sizes.get(name) != size:
            raise InputError(f"{store / name} is missing or cut short, so the store is damaged. {remedy}")
    return manifest
