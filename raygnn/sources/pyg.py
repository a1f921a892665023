"""`graph.pyg` and `Data` objects."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
import torch_geometric
import xxhash
from scipy.sparse import csr_array

from raygnn.graph.chunks import GraphInput
from raygnn.sources.arrays import ARRAY_NAMES, read_arrays
from raygnn.spec.errors import InputError, suggest
from raygnn.spec.graph import Graph, PygDataset


class PygGraph:
    def __init__(self, arrays: dict[str, Any], origin: str, graph: Graph) -> None:
        self._arrays, self._origin, self._graph = arrays, origin, graph

    def fingerprint(self) -> Any:
        def digest(array: Any) -> Any:
            parts = [array.indptr, array.indices, array.data] if isinstance(array, csr_array) else [array]
            hashes = [xxhash.xxh3_128_hexdigest(np.ascontiguousarray(part).ravel().data) for part in parts]
            return [array.shape, array.dtype.str, hashes]

        return {name: digest(array) for name, array in self._arrays.items()}

    @contextmanager
    def open(self, scratch: Path) -> Iterator[GraphInput]:
        openers = {name: partial(self._arrays.get, name) for name in self._arrays}
        yield read_arrays(openers, self._origin, self._graph)


def from_data(data: Any, graph: Graph, origin: str = "the Data object") -> PygGraph:
    if isinstance(data, torch_geometric.data.Dataset):
        if len(data) != 1:
            raise InputError(f"{origin} holds {len(data):,} graphs. raygnn trains on a single graph")
        data = data[0]
    if isinstance(data, torch_geometric.data.HeteroData):
        raise InputError(f"{origin} has several types, which raygnn cannot train on. Use its to_homogeneous()")
    if not isinstance(data, torch_geometric.data.Data):
        raise InputError(f"A job is a path, a dict, a JobSpec or a PyG Data object, not a {type(data).__name__}")
    arrays = {name: _to_numpy(data[name], name) for name in ARRAY_NAMES if name in data}
    return PygGraph(arrays, origin, graph)


def from_dataset(spec: PygDataset, graph: Graph) -> PygGraph:
    transforms = []
    for item in spec.transforms:
        for name, args in ({item: {}} if isinstance(item, str) else item).items():
            with _blame(f"graph.pyg.transforms: {name}"):
                transforms.append(_find(torch_geometric.transforms, name, "graph.pyg.transforms")(**args))
    # Random data sets and transforms must give the same graph each time, or no store would be reused.
    with _blame(f"graph.pyg: {spec.dataset}"), _seeded():
        dataset = _find(torch_geometric.datasets, spec.dataset, "graph.pyg.dataset")(**spec.args)
        if transforms:
            dataset.transform = torch_geometric.transforms.Compose(transforms)
        return from_data(dataset, graph, f"the data set {spec.dataset}")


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
def _blame(what: str) -> Iterator[None]:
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
