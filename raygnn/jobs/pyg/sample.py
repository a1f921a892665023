"""Draws a sampled subgraph of a store as PyG data, with the labels that fall inside it."""

from typing import Any

import numpy as np
import torch

from raygnn.graph.format.manifest import SPLITS, Manifest, target_file
from raygnn.graph.format.user_ids import UserIds
from raygnn.jobs.pyg.subgraph import PygSubgraph, as_labels
from raygnn.sampling.features.reader import FeatureReader
from raygnn.sampling.kernels import derive_key, shuffled
from raygnn.sampling.neighbors.subgraphs import Subgraph, SubgraphSampler
from raygnn.sampling.schedule.steps import Schedule
from raygnn.sampling.view import GraphView
from raygnn.storage.local_copy import LocalArrays


def draw_sample(files: LocalArrays, manifest: Manifest, schedule: Schedule, seeds: int | np.ndarray) -> Any:
    """Return a sample as `Data` or `HeteroData`. `seeds` is a number of seeds to draw, or an array of global ids."""
    view, targets, key = GraphView.of_files(files, manifest), manifest.targets, derive_key(schedule.seed, "sample")
    starts = {targets.node_type: seeds} if isinstance(seeds, np.ndarray) else _drawn(files, manifest, seeds, key)
    sampler = SubgraphSampler(view, schedule.sampler, returns_times=True, ages=schedule.edge_ages)
    subgraph = sampler.subgraph(starts, schedule.num_neighbors, key)
    piece = PygSubgraph(manifest, subgraph, FeatureReader(view, 0).of_subgraph(subgraph))
    for index, (store, nodes) in enumerate(zip(piece.nodes, subgraph.nodes, strict=True)):
        store.node_id = UserIds(files, manifest, index).of_global_ids(nodes.n_id).to_pylist()
    if targets.edges is None:
        _label_nodes(piece.nodes[targets.node_type], files, manifest, subgraph)
    elif not targets.holds_out_edges:
        _label_edges(piece, files, manifest, subgraph)
    return piece.data


def _drawn(files: LocalArrays, manifest: Manifest, count: int, key: int) -> dict[int, np.ndarray]:
    """Draw `count` random seeds, and return their nodes by type. Seeds in no split are the last resort."""
    targets = manifest.targets
    splits = [split for split in SPLITS[:3] if targets.size(split)] or ["other"]
    bounds = np.cumsum([0, *map(targets.size, splits)])
    places = shuffled(np.arange(min(count, bounds[-1])), int(bounds[-1]), key)
    starts: dict[int, list[np.ndarray]] = {each: [] for each in targets.node_types}
    for split, first, last in zip(splits, bounds, bounds[1:], strict=False):
        rows = places[(first <= places) & (places < last)] - first
        for name, node_type in [
            ("node", targets.node_type),
            *[("target", targets.node_types[-1])] * bool(targets.edges),
        ]:
            starts[node_type].append(files.map(target_file(split, name))[rows])
    return {node_type: np.concatenate(parts) for node_type, parts in starts.items()}


def _rows_among(files: LocalArrays, manifest: Manifest, subgraph: Subgraph) -> dict[str, np.ndarray]:
    """Return the arrays of the labelled rows whose nodes were all sampled, and each row's `split`.

    The nodes are given as indices into the subgraph.
    """
    targets, parts = manifest.targets, []
    ends = {"node": targets.node_type} | ({"target": targets.node_types[-1]} if targets.edges else {})
    index_of = {each: np.full(manifest.node_types[each].count, -1, np.int32) for each in targets.node_types}
    for node_type, index in index_of.items():
        index[subgraph.nodes[node_type].n_id] = np.arange(len(subgraph.nodes[node_type].n_id))
    for code, split in enumerate(SPLITS[:3]):
        names = [name for name in (*ends, "y", "relation", "time") if target_file(split, name) in manifest.files]
        arrays = {name: files.map(target_file(split, name)) for name in names}
        arrays |= {name: index_of[node_type][arrays[name]] for name, node_type in ends.items()}
        rows = np.flatnonzero(np.min([arrays[name] for name in ends], axis=0) >= 0)
        parts.append({name: values[rows] for name, values in arrays.items()} | {"split": np.full(len(rows), code)})
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _label_nodes(store: Any, files: LocalArrays, manifest: Manifest, subgraph: Subgraph) -> None:
    """Set `y` and the splits' masks on a node store. A node with several labelled rows gets its latest."""
    rows = _rows_among(files, manifest, subgraph)
    if "y" not in rows:
        return
    order = np.argsort(rows.get("time", rows["split"]), kind="stable")
    for name, absent in (("y", np.nan if rows["y"].dtype.kind == "f" else -1), ("split", -1)):
        spread = np.full((store.num_nodes, *rows[name].shape[1:]), absent, rows[name].dtype)
        spread[rows["node"][order]] = rows[name][order]
        rows[name] = spread
    store.y = as_labels(rows["y"])
    for code, split in enumerate(SPLITS[:3]):
        store[f"{split}_mask"] = torch.from_numpy(rows["split"] == code)


def _label_edges(piece: PygSubgraph, files: LocalArrays, manifest: Manifest, subgraph: Subgraph) -> None:
    rows = _rows_among(files, manifest, subgraph)
    for store, own in piece.seed_stores(rows["relation"]) if "y" in rows else ():
        piece.set_label_types(store, rows["relation"][own])
        store.edge_label_index = torch.from_numpy(np.stack([rows["node"][own], rows["target"][own]])).long()
        store.edge_label, store.edge_label_split = as_labels(rows["y"][own]), torch.from_numpy(rows["split"][own])
