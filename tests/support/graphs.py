"""Small graphs, and stores of them."""

import pickle
import uuid
from pathlib import Path

import numpy as np

import raygnn
from raygnn.graph.format.manifest import TARGETS, edge_file, global_id_file, node_file
from raygnn.graph.format.manifest_file import read_manifest
from raygnn.graph.format.store_files import in_place
from raygnn.graph.format.user_ids import UserIds
from raygnn.sampling.features.reader import FeatureReader
from raygnn.sampling.neighbors.sampler import Sampler
from raygnn.sampling.neighbors.subgraphs import SubgraphSampler
from raygnn.sampling.stored_sum import sums_file
from raygnn.sampling.view import GraphView
from raygnn.storage.local_copy import LocalArrays


def untidy_graph(nodes=90, edges=420, features=6, classes=3, seed=0, sparse=False):
    """Directed, with isolated nodes, self loops, repeated edges and unlabelled nodes."""
    random = np.random.default_rng(seed)
    edge_index = random.integers(nodes - 4, size=(2, edges))
    edge_index[1, :12] = edge_index[0, :12]
    edge_index[:, 20:36] = edge_index[:, 4:20]
    y = random.integers(classes, size=nodes)
    x = random.standard_normal((nodes, 80 if sparse else features)).astype(np.float32)
    if sparse:
        x *= random.random(x.shape) < 0.05
    x[np.arange(nodes), y] += 1
    order = random.permutation(nodes)
    train, val, test, rest = np.split(order, [nodes * 41 // 90, nodes * 60 // 90, nodes * 80 // 90])
    y[rest[::2]] = -1
    return {"edge_index": edge_index, "x": x, "y": y, "train_idx": train, "val_idx": val, "test_idx": test}


def save_arrays(folder, arrays):
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in arrays.items():
        np.save(folder / name, array)
    return folder


def make_store(folder, arrays=None, partitions=1, *, data=None, task=None, **graph):
    unique = folder / uuid.uuid4().hex[:8]
    if arrays is not None:
        graph["arrays"] = save_arrays(unique / "input", arrays)
    keys = {"graph": {**graph, "partitions": partitions}, "task": task or {}}
    return StoreContents(raygnn.partition(data, output=unique / "store", **keys).path)


class StoreContents:
    """Reads a store back into the input's own order, by the format's description alone."""

    def __init__(self, path):
        self.path, self.manifest = path, read_manifest(path)
        self.files = in_place(path, self.manifest)
        self.parts = range(self.manifest.partitions)

    def global_id(self, node_type=0):
        return np.load(self.path / global_id_file(node_type))

    def input_id(self, node_type=0):
        return np.concatenate([np.load(self.path / node_file(p, node_type, "input_id")) for p in self.parts])

    def user_ids(self, node_type=0):
        return (
            UserIds(self.files, self.manifest, node_type)
            .of_input_ids(np.arange(len(self.global_id(node_type))))
            .to_pylist()
        )

    def part(self):
        return np.searchsorted(self.manifest.node_types[0].offsets, self.global_id(), side="right") - 1

    def x(self, index=0):
        return FeatureReader(self.view(), 0).as_matrix(self.global_id(index), index)

    def edge_array(self, edge_type, array, change=lambda values: values):
        return np.concatenate([change(np.load(self.path / edge_file(p, edge_type, array))) for p in self.parts])

    def ends(self, edge_type=0):
        """Return sources and targets, in the store's order."""
        kind = self.manifest.edge_types[edge_type]
        target = np.repeat(self.input_id(kind.target_type), self.edge_array(edge_type, "indptr", np.diff))
        return self.input_id(kind.source_type)[self.edge_array(edge_type, "source")], target

    def edges(self, edge_type=0, *columns):
        """Return (edge id, source, target, *columns) rows, sorted."""
        arrays = (
            self.edge_array(edge_type, "edge_id"),
            *self.ends(edge_type),
            *(self.edge_array(edge_type, c) for c in columns),
        )
        return sorted(zip(*(array.tolist() for array in arrays), strict=True))

    def links(self, split):
        return list(zip(self.seeds(split, "node").tolist(), self.seeds(split, "target").tolist(), strict=True))

    def split(self, name):
        """Return {input id: label} of a split's nodes."""
        nodes, y = (np.load(self.path / TARGETS / name / f"{array}.npy") for array in ("node", "y"))
        labels = [self.manifest.targets.classes[index] if index >= 0 else None for index in y]
        return dict(zip(self.input_id()[nodes].tolist(), labels, strict=True))

    def seeds(self, split, array):
        """Nodes come as input ids."""
        values, targets = np.load(self.path / TARGETS / split / f"{array}.npy"), self.manifest.targets
        node_type = {"node": targets.node_type, "target": targets.node_types[-1]}.get(array)
        return values if node_type is None else self.input_id(node_type)[values]

    def seed_arrays(self):
        return in_place(self.path, self.manifest, self.manifest.seed_files())

    def subgraph(self, seeds, fan_outs, key=0, **view):
        """Around input ids of the first type."""
        return SubgraphSampler(self.view(**view)).subgraph({0: self.global_id()[seeds]}, fan_outs, key)

    def stored_sum(self, schedule, view=None, cache_bytes=0, folder=None):
        """By global id."""
        from raygnn.training.data.stored_sum import SumMaker  # It imports torch.

        view = view or self.view()
        maker = SumMaker(view, FeatureReader(view, cache_bytes), schedule, folder, lambda: None)
        return np.concatenate([rows for _, rows in maker.blocks(0, self.manifest.nodes)])

    def _sum_files(self, schedule):
        """Save each partition's stored sum beside the store, and return the files' places."""
        folder, bounds = self.path.parent / uuid.uuid4().hex[:8], self.manifest.node_types[0].offsets[1:-1]
        save_arrays(folder, {str(p): rows for p, rows in enumerate(np.split(self.stored_sum(schedule), bounds))})
        return {sums_file(p): (folder / f"{p}.npy", 0) for p in self.parts}

    def view(self, local=None, features_on_disk=False, neighbours=(), schedule=None):
        """Partitions that are not `local` answer through pickles, as if from another node.

        With a `schedule`, they have its stored sum, if any.
        """
        sums = self._sum_files(schedule) if schedule and schedule.stored_sum else {}
        files = LocalArrays({**self.files.places, **sums})
        everything = GraphView(self.manifest, dict.fromkeys(self.parts, files), None, has_sums=bool(sums))

        def call(partition, question):
            question = pickle.loads(pickle.dumps(question))
            return lambda: pickle.loads(pickle.dumps(question(everything.local[partition])))

        here = self.parts if local is None else local
        arrays = {p: in_place(self.path, self.manifest, self.manifest.partition_files(p)) for p in here}
        arrays = {p: LocalArrays({**each.places, **sums}) for p, each in arrays.items()}
        edges = {p: in_place(self.path, self.manifest, self.manifest.structure_files(p)) for p in neighbours}
        return GraphView(self.manifest, arrays, call, features_on_disk, edges, has_sums=bool(sums))

    def sampler(self, schedule, local=None, neighbours=()):
        return Sampler(self.view(local, neighbours=neighbours), self.seed_arrays(), schedule)
