"""Read PyG graphs: `Data` and `HeteroData` objects, and the data sets of `graph.pyg`."""

import math
import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import ModuleType
from typing import Any

import numpy as np
import torch
import torch_geometric
import xxhash
from scipy.sparse import csr_array

from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.format.build_config import BuildConfig
from raygnn.graph.format.chunks import GraphInput
from raygnn.graph.format.schema import EdgeName
from raygnn.sources.arrays.graph import TypedArrays, read_arrays
from raygnn.sources.arrays.labels import SPLIT_NAMES, Arrays
from raygnn.sources.arrays.names import AFTER_LINK_SPLIT, ARRAY_NAMES, EDGE_ARRAYS, NODE_ARRAYS, is_read
from raygnn.sources.limits import most_rows
from raygnn.spec.errors import InputError, counted, suggest
from raygnn.spec.graph import Graph, PygDataset

_MOST_MADE_DENSE, _DENSE_PER_ENTRY = 10**8, 10_000
_GRAPHS = torch_geometric.data.Data, torch_geometric.data.HeteroData


class PygGraph:
    """The `Source` for a PyG graph in memory, whose tensors have been converted to NumPy arrays."""

    def __init__(self, arrays: TypedArrays, origin: str, graph: Graph, build_config: BuildConfig) -> None:
        self._arrays, self._origin, self._graph, self._build_config = arrays, origin, graph, build_config

    @property
    def has_relations(self) -> bool:
        return any("edge_type" in arrays for arrays in self._arrays.edges.values())

    def fingerprint(self) -> Any:
        def digest(array: Any) -> Any:
            parts = [array.indptr, array.indices, array.data] if isinstance(array, csr_array) else [array]
            hashes = [
                xxhash.xxh3_128_hexdigest(np.ascontiguousarray(part).ravel().view(np.uint8).data) for part in parts
            ]
            return [array.shape, array.dtype.str, hashes]

        types = [*self._arrays.nodes.items(), *self._arrays.edges.items()]
        digests = [[str(key), {name: digest(array()) for name, array in arrays.items()}] for key, arrays in types]
        return [digests, dict(self._arrays.counts)]

    @contextmanager
    def open(self, steps: Steps) -> Iterator[GraphInput]:
        yield read_arrays(self._arrays, self._origin, self._graph, self._build_config)


def from_data(data: Any, graph: Graph, build_config: BuildConfig, origin: str = "the Data object") -> PygGraph:
    """Return the source for a `Data` or `HeteroData` object, or for a `Dataset` of one graph."""
    if isinstance(data, torch_geometric.data.Dataset):
        if len(data) != 1:
            raise InputError(f"{origin} holds {len(data):,} graphs. raygnn trains on a single graph")
        data = data[0]
    if isinstance(data, tuple | list) and data and all(isinstance(each, _GRAPHS) for each in data):
        raise InputError(f"{origin} is {counted(len(data), 'graph')}, {AFTER_LINK_SPLIT}. graph.split holds edges out")
    if not isinstance(data, _GRAPHS):
        raise InputError(f"A job is a path, a dict, a JobSpec or a PyG Data object, not a {type(data).__name__}")
    _check_shapes(data, origin)
    if isinstance(data, torch_geometric.data.HeteroData):
        return PygGraph(_typed(data, origin, graph), origin, graph, build_config)
    store, sizes = _with_edge_index(data.to_dict(), origin)
    if sizes is not None and sizes[0] != sizes[1]:
        raise InputError(f"{origin}: adj_t has the shape {sizes[::-1]}. Give a square one, or a HeteroData object")
    unused, count = list[str](), store.get("num_nodes", sizes and sizes[0])
    openers = _openers(store, {name: name for name in ARRAY_NAMES}, graph, unused)
    return PygGraph(TypedArrays.of_one_type(openers, count, unused), origin, graph, build_config)


def _with_edge_index(store: dict[str, Any], origin: str) -> tuple[dict[str, Any], tuple[int, int] | None]:
    """Convert `adj_t`, whose rows are targets, to an `edge_index` if the PyG store has none.

    Return the attributes, and the numbers of source and target nodes if `adj_t` gave them.
    """
    if "edge_index" in store or (adj_t := store.get("adj_t")) is None:
        return store, None
    if isinstance(adj_t, torch.Tensor) and adj_t.dim() >= 2:
        entries = adj_t.detach().cpu()
        entries = entries.to_sparse(2) if entries.layout == torch.strided else entries.to_sparse_coo()
        (target, source), values, shape = entries._indices(), entries._values(), entries.shape
    elif hasattr(adj_t, "coo") and hasattr(adj_t, "sparse_sizes"):  # torch_sparse's SparseTensor
        (target, source, values), shape = adj_t.coo(), adj_t.sparse_sizes()
    else:
        raise InputError(f"{origin}: adj_t is no matrix of torch's or torch_sparse's. Give one, or edge_index")
    found = {"edge_index": torch.stack([source, target])}
    if values is not None and (values.dim() > 1 or (values != 1).any()):
        found["edge_attr" if values.dim() > 1 else "edge_weight"] = values
    return {name: value for name, value in store.items() if name != "adj_t"} | found, (shape[1], shape[0])


def _check_shapes(data: Any, origin: str) -> None:
    """Refuse a sparse or expanded tensor whose shape is far larger than what it stores, before it is converted."""
    tensors = [
        (name, store[name])
        for store in data.stores
        for name in (*ARRAY_NAMES, "adj_t")
        if name in store and isinstance(store[name], torch.Tensor)
    ]
    edges = sum(_stored(tensor) // 2 for name, tensor in tensors if name == "edge_index")
    for name, tensor in tensors:
        stored = _stored(tensor)
        problem = f"{origin}: {name} has the shape {tuple(tensor.shape)}, and stores {counted(stored, 'value')}"
        if max(tensor.shape, default=0) > (limit := most_rows(stored + edges)):
            raise InputError(f"{problem}. For so few, the limit is {limit:,} rows or columns. Correct its shape")
        limit = _MOST_MADE_DENSE + _DENSE_PER_ENTRY * (stored + edges)
        if (name not in ("x", "adj_t") or tensor.layout == torch.strided) and math.prod(tensor.shape) > limit:
            raise InputError(f"{problem}. For so few, the limit is {limit:,} once it is dense. Correct its shape")


def _stored(tensor: torch.Tensor) -> int:
    """Return how many values a tensor really stores, which is fewer than its shape if it is sparse or expanded."""
    if tensor.layout == torch.strided:
        return math.prod(size for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if stride)
    return (tensor._values() if tensor.is_sparse else tensor.values()).numel()


def _typed(data: Any, origin: str, graph: Graph) -> TypedArrays:
    if not data.edge_types:
        raise InputError(f"{origin} has no edge types. Give it at least one edge_index")
    stores: dict[str, Any] = {end: {} for source, _, target in data.edge_types for end in (source, target)} | dict(
        data.node_items()
    )
    stores = {name: stores[name] for name in dict.fromkeys([*data.node_types, *stores])}
    edge_names = {"time": "edge_time", "y": "edge_label"}
    edge_names |= {name: name for name in (*EDGE_ARRAYS, *SPLIT_NAMES) if name != "edge_type"}
    edges, counts, unused = {}, dict[str, int | None](), list(data.stores[0])
    for (source, relation, target), given in data.edge_items():
        store, sizes = _with_edge_index(given.to_dict(), origin)
        edges[EdgeName(source, relation, target)] = _openers(store, edge_names, graph, unused)
        counts |= {} if sizes is None else {source: sizes[0], target: sizes[1]}
    return TypedArrays(
        {name: _openers(store, {each: each for each in NODE_ARRAYS}, graph, unused) for name, store in stores.items()},
        edges,
        counts | {name: int(store["num_nodes"]) for name, store in stores.items() if "num_nodes" in store},
        unused,
    )


def _openers(store: Any, names: dict[str, str], graph: Graph, unused: list[str]) -> Arrays:
    """Return a PyG store's arrays, renamed from PyG's names to ours by `names`. Add the rest to `unused`."""
    names = {theirs: ours for theirs, ours in names.items() if theirs in store and is_read(theirs, graph)}
    unused += [name for name in store if name not in names and name != "num_nodes" and not name.startswith("_")]
    arrays = {ours: _to_numpy(store[theirs], ours) for theirs, ours in names.items() if is_read(ours, graph)}
    return {name: partial(arrays.get, name) for name in arrays}


def from_dataset(spec: PygDataset, graph: Graph, build_config: BuildConfig) -> PygGraph:
    """Load the data set that `graph.pyg` names, apply its transforms, and return its source."""
    transforms = []
    for item in spec.transforms:
        for name, args in ({item: {}} if isinstance(item, str) else item).items():
            with _as_input_error(f"graph.pyg.transforms: {name}"):
                transforms.append(_find(torch_geometric.transforms, name, "graph.pyg.transforms")(**args))
    # Random data sets and transforms must give the same graph each time, or no store would be reused.
    with _as_input_error(f"graph.pyg: {spec.dataset}"), _seeded():
        dataset = _find(torch_geometric.datasets, spec.dataset, "graph.pyg.dataset")(**spec.args)
        if transforms:
            dataset.transform = torch_geometric.transforms.Compose(transforms)
        return from_data(dataset, graph, build_config, f"the data set {spec.dataset}")


def _to_numpy(value: Any, name: str) -> Any:
    if not isinstance(value, torch.Tensor):
        return np.asarray(value)
    tensor = value.as_tensor() if hasattr(value, "as_tensor") else value
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        tensor = tensor.float()
    if tensor.layout == torch.strided or name != "x":
        return tensor.to_dense().numpy()
    entries = tensor.to_sparse_coo().coalesce()
    return csr_array((entries.values().numpy(), tuple(entries.indices().numpy())), shape=tensor.shape)


def _find(module: ModuleType, name: str, key: str) -> Any:
    if name not in module.__all__:
        raise InputError(f"{key}: {module.__name__} has no {name!r}. {suggest(name, module.__all__)}")
    return getattr(module, name)


@contextmanager
def _as_input_error(what: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"{what} failed with {type(error).__name__}: {error}. Check its arguments. A data set needs a "
            "writable root, and a network unless its raw files are there"
        ) from None


@contextmanager
def _seeded() -> Iterator[None]:
    """Seed Python's, NumPy's and torch's generators with 0 for the block, and then restore their states."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            random.seed(0)
            np.random.seed(0)
            torch.default_generator.manual_seed(0)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
