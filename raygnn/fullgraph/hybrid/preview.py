"""Previews, for `raygnn plan`, which remote neighbours a `full_graph` job would cache and which it would receive."""

from pathlib import Path

import numpy as np

from raygnn.fullgraph.hybrid.costs import Costs, split_by_speed
from raygnn.fullgraph.hybrid.dependencies import DependencyFinder, run_in_process
from raygnn.fullgraph.hybrid.splitting import Split
from raygnn.graph.format.manifest import Manifest, target_file
from raygnn.graph.format.store_files import in_place
from raygnn.sampling.neighbourhoods import StoredNeighbourhoods
from raygnn.sampling.view import GraphView
from raygnn.spec.units import MB, TB
from raygnn.storage.space import Space


def preview(store: Path, manifest: Manifest, costs: Costs, strategy: str, rooms: list[int]) -> Split:
    """Run every trainer's decision in this process, and return the resulting split.

    `rooms` has each trainer's memory for tables. The trainers are assumed to be equally fast.
    """
    files = in_place(store, manifest)
    graph = StoredNeighbourhoods(GraphView.of_files(files, manifest), 32 * MB, lambda: None)
    bounds = split_by_speed(graph.ids.offsets, [1.0] * len(rooms))
    seeds = np.arange(graph.nodes) if manifest.targets.edges else np.sort(files.map(target_file("train", "node")))
    decisions = [
        DependencyFinder(graph, bounds, rank, costs, Space(TB, None), room).decide(own, strategy)
        for rank, (room, own) in enumerate(
            zip(rooms, np.split(seeds, np.searchsorted(seeds, bounds[1:-1])), strict=True)
        )
    ]
    return run_in_process(decisions)[0][1]
