"""`graph.partitioner: mincut`."""

import numpy as np

from raygnn.graph.compiled import offsets
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.pieces import Outputs
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.dataflow.tasks import Needs, Task
from raygnn.graph.partition.adjacency import EdgeSorter, both_ways
from raygnn.graph.partition.incremental import EarlierStore, place_new_nodes
from raygnn.graph.partition.structure import Structure
from raygnn.spec.errors import counted


def by_mincut(steps: Steps, graph: Structure, partitions: int, keep: EarlierStore | None = None) -> list[StoredArray]:
    """Partition the nodes of all types as one undirected graph. With `keep`, old nodes stay where they were."""
    first, seeds = offsets(np.array([nodes.count for nodes in graph.nodes])), graph.count_seeds()
    kept = None if keep is None else np.concatenate([keep.parts(nodes) for nodes in graph.nodes])
    if kept is not None:
        old, new = int((kept >= 0).sum()), int((kept < 0).sum())
        graph.notes.append(f"{counted(old, 'node')} kept their partition, and {new:,} are new.")

    def cut() -> Outputs:
        from raygnn.graph.partition.multilevel import partition

        total = int(first[-1])
        balanced, sorter = np.zeros((total, 3), np.int64), EdgeSorter(steps.scratch, total, total)
        balanced[:, 0] = 1
        balanced[first[graph.seed_type] : first[graph.seed_type + 1], 2] = seeds.read()
        for each in graph.edges:
            balanced[first[each.target_type] : first[each.target_type + 1], 1] += each.adjacency.degree.read()
            for span in each.adjacency.ranges:
                source = span.columns["source"].read() + first[each.source_type]
                target = np.repeat(np.arange(span.start, span.stop), span.degree.read()) + first[each.target_type]
                is_whole = len(graph.nodes) == len(graph.edges) == 1 and each.symmetric
                sorter.add(*([source, target, source] if is_whole else both_ways(source, target, source)))
        undirected = sorter.finish("keep")
        if kept is not None:
            return {"part": place_new_nodes(undirected, kept, partitions)}
        return {"part": partition(undirected, balanced, partitions, steps.scratch)}

    (piece,) = steps.run("partitioning", [Task(cut, Needs(driver=True))])
    return [piece["part"].view(*first[at : at + 2]) for at in range(len(graph.nodes))]
