"""No process of a job keeps an array as long as the graph, beyond those in docs/reference/memory.md."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from raygnn.graph.format import user_ids
from raygnn.graph.format.manifest import user_id_file
from raygnn.graph.format.user_ids import UserIds
from raygnn.planning.memory import workload
from raygnn.runs.predictions import spool
from raygnn.runs.predictions.writer import PredictionWriter
from raygnn.sampling.schedule.steps import Step
from raygnn.storage import npy
from raygnn.storage.local_copy import LocalArrays
from raygnn.tasks import measures
from tests.support.graphs import make_store
from tests.support.memory import peak_of, resident
from tests.support.ranks import setup_for

NODES, SMALL = 200_000, {"training": {"batch_size": 64, "num_neighbors": [3, 3]}}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    random = np.random.default_rng(0)
    graph = {"edge_index": random.integers(NODES, size=(2, 2 * NODES)), "x": np.ones((NODES, 1), np.float32)}
    graph["y"] = random.integers(2, size=NODES)
    return make_store(tmp_path_factory.mktemp("large"), graph, 2, partitioner="hash")


def test_a_sampler_takes_under_a_byte_for_each_node(store):
    schedule = setup_for(store, **SMALL).schedule

    def sample():
        store.sampler(schedule).shard(Step("train", 0, 0), 0)

    sample()
    assert peak_of(sample) < NODES


def test_the_driver_samples_the_same_shards_and_keeps_none_of_the_store_resident(store, monkeypatch):
    schedule, seen, of = setup_for(store, **SMALL).schedule, [], workload.TypedShape.of
    expected = store.sampler(schedule).shard(Step("train", 0, 2), 0).subgraph
    before = resident(store.path)
    monkeypatch.setattr(npy, "WINDOW_BYTES", 2**16)
    monkeypatch.setattr(
        workload.TypedShape, "of", lambda *each: seen.append((each[0], resident(store.path))) or of(*each)
    )
    workload.measure_workload(store.path, store.manifest, schedule)
    np.testing.assert_array_equal(seen[-1][0].nodes[0].n_id, expected.nodes[0].n_id)
    np.testing.assert_array_equal(seen[-1][0].edges[0].source, expected.edges[0].source)
    assert max(size for _, size in seen) <= before


@pytest.mark.parametrize("rows", [0, 5000])
def test_writing_predictions_takes_under_two_bytes_for_each_seed(store, tmp_path, monkeypatch, rows):
    monkeypatch.setattr(spool, "LEAST_ORDERED_ROWS", 2**10)
    monkeypatch.setattr(spool, "_CHUNK_BYTES", 2**18)

    def write():
        writer = PredictionWriter(store.path, store.manifest, "node_classification", tmp_path / "scores")
        for first in range(0, rows, 500):
            writer.add("test", first + np.arange(500), np.ones((500, 2), np.float32))
        list(writer.finish())

    write()
    assert peak_of(write) < 2 * NODES


def test_ids_are_looked_up_in_blocks_both_ways(store, tmp_path, monkeypatch):
    monkeypatch.setattr(user_ids, "_LEAST_BLOCK", 5000)
    rows = np.array([NODES - 1, 7, 123_456, 7, 60_000])
    nodes, numbered = store.global_id()[rows], UserIds(store.files, store.manifest, 0)
    assert numbered.find(pa.array([*map(str, rows), "7.0", "x"])).tolist() == [*nodes, nodes[1], -1]
    assert numbered.of_global_ids(nodes).to_pylist() == rows.tolist()  # A file is verified when it is first read.
    assert peak_of(lambda: (numbered.find(pa.array(rows)), numbered.of_global_ids(nodes))) < NODES

    table = pa.table({"id": pa.array(np.arange(NODES) * 2).cast(pa.large_string())})
    with pa.ipc.new_file(tmp_path / "ids", table.schema) as file:
        file.write_table(table, max_chunksize=30_000)
    files = LocalArrays({**store.files.places, user_id_file(0): (tmp_path / "ids", 0)})
    named = UserIds(files, replace(store.manifest, node_types=[replace(store.manifest.node_types[0], has_ids=True)]), 0)
    ids = named.of_global_ids(nodes)
    assert ids.to_pylist() == [str(2 * row) for row in rows] and named.find(ids).tolist() == nodes.tolist()


def test_the_areas_take_under_twenty_bytes_for_each_score_and_do_not_depend_on_the_blocks(monkeypatch):
    random = np.random.default_rng(0)
    y, scores = random.integers(2, size=NODES), random.random(NODES, np.float32)
    scores[:5000] = 0.5
    expected = measures.areas(y, scores)
    monkeypatch.setattr(measures, "_AT_ONCE", 2000)
    assert measures.areas(y, scores) == expected
    assert peak_of(lambda: measures.areas(y, scores)) < 20 * NODES
