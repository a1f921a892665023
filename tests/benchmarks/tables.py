"""`raygnn partition` on the reference graph as CSV with text ids, and on a tenth of it.

Usage: python -m tests.benchmarks.tables [runs=1]
"""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv

from tests.benchmarks.harness import Goals
from tests.benchmarks.partitioning import SPLIT, alternating, ours
from tests.benchmarks.peers import REFERENCE_NODES, reference_arrays

FILES = 16  # for each of the two tables


def exported(nodes, folder):
    edge_index, x, y = (np.load(reference_arrays(nodes) / f"{name}.npy") for name in ("edge_index", "x", "y"))
    ids = pa.array([f"user-{number:016x}" for number in np.random.default_rng(0).integers(2**63, size=nodes)])
    tables = {
        "nodes": pa.table({"id": ids, "label": y, **{f"x{at}": column for at, column in enumerate(x.T)}}),
        "edges": pa.table({"source": ids.take(edge_index[0]), "target": ids.take(edge_index[1])}),
    }
    for name, table in tables.items():
        (folder / name).mkdir(parents=True)
        rows = -(-len(table) // FILES)
        for part in range(FILES):
            pyarrow.csv.write_csv(table.slice(part * rows, rows), folder / name / f"part-{part}.csv")
    size = sum(file.stat().st_size for file in folder.glob("*/*"))
    print(f"       {nodes:,} nodes and {edge_index.shape[1]:,} edges in {size / 2**20:.0f}MB of text", flush=True)
    return ours(nodes={"path": str(folder / "nodes"), "features": "x0.."}, edges=str(folder / "edges"), split=SPLIT)


if __name__ == "__main__":
    goals = Goals()
    with tempfile.TemporaryDirectory() as scratch:
        sizes = REFERENCE_NODES // 10, REFERENCE_NODES
        commands = {f"{nodes:,} nodes": exported(nodes, Path(scratch, str(nodes))) for nodes in sizes}
        (small_s, _), (large_s, memory) = alternating(commands)
    goals.check(memory < 1500, f"{memory:.0f}MB at the peak")
    goals.check(
        large_s <= 12 * small_s,
        f"ten times the rows: {large_s:.1f} s against {small_s:.1f} s, {large_s / small_s:.1f} times",
    )
    goals.exit()
