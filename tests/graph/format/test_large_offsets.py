"""Edge offsets beyond 2**31 and 2**32 work. The edges before them are a hole in a sparse file."""

from dataclasses import replace

import numpy as np
import pytest

from raygnn.graph.build.writer import _Partitioned
from raygnn.graph.dataflow.arrays import FileRows, StoredArray
from raygnn.graph.dataflow.shared import DirectFolder
from raygnn.graph.dataflow.shuffle import Runs
from raygnn.graph.format.manifest import edge_file
from raygnn.graph.format.manifest_file import read_manifest
from raygnn.graph.format.store_files import in_place
from raygnn.sampling.partition import Partition
from raygnn.sampling.source_ids import SourceIds
from raygnn.storage.folders import LocalFolder
from raygnn.storage.npy import NpyAppender
from tests.support.graphs import make_store

pytestmark = pytest.mark.parametrize("hole", [2**31 - 3, 2**32 + 5])
SOURCE, TARGET = np.array([3, 0, 3, 2, 1, 3, 0]), np.array([2, 1, 2, 2, 3, 1, 2])


def lengthen(path, size):
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size + size)


def test_runs_are_read_from_large_offsets(tmp_path, hole):
    (tmp_path / "run").touch()
    lengthen(tmp_path / "run", 8 * hole)
    with (tmp_path / "run").open("ab") as file:
        file.write(SOURCE.tobytes())
    source = StoredArray([FileRows(DirectFolder(LocalFolder(tmp_path), None), "run", 0, hole + 7, 8)], np.int64)
    runs = Runs([{"source": source, "bounds": StoredArray.of(np.array([0, hole, hole + 3, hole + 7]))}] * 2)
    assert runs.ranges(100) == [(0, 1), (1, 3)]
    assert runs.select(2, 3).read()["source"].tolist() == 2 * SOURCE[3:].tolist()


def test_an_indptr_is_joined_across_large_counts(hole):
    arrays = {"ends": [hole, hole + 2, 2 * hole], "row_bounds": [0, 2, 3], "entry_bounds": [0, hole + 2, 2 * hole]}
    grouped = _Partitioned.of([{name: StoredArray.of(np.array(each)) for name, each in arrays.items()}] * 2, [], [])
    assert grouped.indptr(0).read().tolist() == [0, hole, hole + 2, 2 * hole + 2, 2 * hole + 4]
    assert grouped.indptr(1).read().tolist() == [0, hole - 2, 2 * hole - 4]


def test_edges_at_large_offsets_are_sampled(tmp_path, hole):
    path = make_store(tmp_path, {"edge_index": [SOURCE, TARGET], "x": np.ones((4, 1)), "y": np.zeros(4, int)}).path
    manifest = read_manifest(path)
    source = NpyAppender(path / edge_file(0, 0, "source"), np.int32)
    lengthen(source.path, 4 * hole)  # The hole is the edges of node 0.
    source.rows = hole
    source.append(np.array([2, 3, 3, 1, 2, 1, 1]))
    np.save(path / edge_file(0, 0, "indptr"), np.cumsum([0, hole, 2, 4, 1]))
    np.save(path / edge_file(0, 0, "degree"), np.array([hole, 2, 3, 1]))

    manifest = replace(manifest, edge_types=[replace(manifest.edge_types[0], counts=[hole + 7])], checksums={})
    partition = Partition(manifest, 0, in_place(path, manifest, manifest.partition_files(0)), SourceIds(manifest, {}))
    for fan_out in (-1, 4):
        assert partition.draw(np.array([3, 1, 2], np.int32), 0, fan_out, 0).source.tolist() == [1, 2, 3, 3, 1, 2, 1]
    drawn = partition.draw(np.array([0, 2], np.int32), 0, 3, 0)
    assert drawn.degree.tolist() == [hole, 4]
    assert not drawn.source[:3].any() and sorted(drawn.source[3:]) in ([1, 1, 2], [1, 1, 3], [1, 2, 3])
    assert partition.degrees(np.array([1, 2]), 0).tolist() == [2, 3]
