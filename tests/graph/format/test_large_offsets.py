"""Edge offsets beyond 2**31 and 2**32 work. The edges before them are a hole in a sparse file."""

from dataclasses import replace

import numpy as np
import pytest

from raygnn.graph.build.edges import EdgeForm, RecordSpool
from raygnn.graph.build.writer import EdgeFiles
from raygnn.graph.compiled import offsets
from raygnn.graph.format.manifest import edge_file
from raygnn.graph.format.manifest_file import read_manifest
from raygnn.graph.format.schema import EdgeColumns
from raygnn.graph.format.store_files import in_place
from raygnn.graph.partition import adjacency
from raygnn.graph.partition.adjacency import Adjacency, EdgeSorter
from raygnn.sampling.partition import Partition
from raygnn.sampling.source_ids import SourceIds
from tests.support.graphs import make_store

pytestmark = pytest.mark.parametrize("hole", [2**31 - 3, 2**32 + 5])
SOURCE, TARGET = np.array([3, 0, 3, 2, 1, 3, 0]), np.array([2, 1, 2, 2, 3, 1, 2])


def lengthen(path, size):
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size + size)


def test_the_sorter_reads_runs_at_large_offsets(tmp_path, hole):
    sorter = EdgeSorter(tmp_path, 4, 4)
    sorter._runs.append(np.full(sorter._buckets + 1, hole))
    lengthen(sorter._file.path, hole * sorter._record.itemsize)
    for rows in np.split(np.arange(7), [3]):
        sorter.add(SOURCE[rows], TARGET[rows], hole + rows)
    block = sorter.finish("first").block(0, 4, values=True)
    assert (block.source.tolist(), (block.value - hole).tolist()) == ([0, 3, 3, 2, 0, 1], [1, 5, 0, 3, 6, 4])


def test_repeats_merge_at_large_offsets(hole):
    indptr, source, value = np.array([0, 3, 5]), np.array([1, 0, 1, 1, 1], np.int32), np.arange(1, 6)
    adjacency._merge_repeats(indptr, source, value, np.full(2, hole - 1), hole, True, np.empty((2, 0), np.int64))
    assert (indptr.tolist(), source[:3].tolist(), value[:3].tolist()) == ([0, 2, 3], [1, 0, 1], [4, 2, 9])


def test_blocks_are_read_from_large_offsets(tmp_path, hole):
    columns = [adjacency._Column(tmp_path / name, np.dtype(name)) for name in ("int32", "int64")]
    for column, values in zip(columns, (SOURCE, hole + np.arange(7)), strict=True):
        lengthen(column.path, hole * column.dtype.itemsize)
        column.append(values.astype(column.dtype))
    edges = Adjacency(offsets(np.array([hole, 2, 5])), *columns)
    assert list(adjacency._spans(edges.indptr)) == [(0, 1), (1, 3)]
    block = edges.block(1, 3, values=True)
    assert (block.source == SOURCE).all() and (block.value == hole + np.arange(7)).all()


def test_edges_written_at_large_offsets_are_sampled(tmp_path, hole):
    path = make_store(tmp_path, {"edge_index": [SOURCE, TARGET], "x": np.ones((4, 1)), "y": np.zeros(4, int)}).path
    manifest = read_manifest(path)
    form = EdgeForm(manifest.edge_names[0], 0, 0, False, None, EdgeColumns())
    files = EdgeFiles(path, 0, 0, form, [0, 4], RecordSpool(path, None))
    for appender, size in ((files._source, 4), (files._edge_id, 8)):  # The hole is the edges of node 0.
        lengthen(appender.path, hole * size)
        appender.rows = hole
    files._indptr.append(np.array([hole]))
    files._degree.append(np.array([hole]))
    files.append(np.array([2, 4, 1]), np.array([2, 3, 3, 1, 2, 1, 1], np.int32), hole + np.arange(7))
    assert files.count == hole + 7
    assert np.load(path / edge_file(0, 0, "edge_id"), mmap_mode="r")[-1] == hole + 6

    manifest = replace(manifest, edge_types=[replace(manifest.edge_types[0], counts=[files.count])], checksums={})
    partition = Partition(manifest, 0, in_place(path, manifest, manifest.partition_files(0)), SourceIds(manifest, {}))
    for fan_out in (-1, 4):
        assert partition.draw(np.array([3, 1, 2], np.int32), 0, fan_out, 0).source.tolist() == [1, 2, 3, 3, 1, 2, 1]
    drawn = partition.draw(np.array([0, 2], np.int32), 0, 3, 0)
    assert drawn.degree.tolist() == [hole, 4]
    assert not drawn.source[:3].any() and sorted(drawn.source[3:]) in ([1, 1, 2], [1, 1, 3], [1, 2, 3])
    assert partition.degrees(np.array([1, 2]), 0).tolist() == [2, 3]
