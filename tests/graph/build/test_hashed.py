import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from raygnn.graph.build.hashed.sorting import SortPlan

import raygnn
from raygnn import InputError, RunError
from raygnn.graph.format import chunks
from raygnn.graph.format.manifest import MANIFEST, edge_file
from raygnn.sources.arrays.files import ArrayFiles
from raygnn.sources.stores.request import StoreRequest
from raygnn.spec.loading.loader import load_spec
from raygnn.spec.task import Task
from raygnn.storage.locations import open_folder
from tests.support.graphs import make_store, save_arrays, untidy_graph
from tests.support.places import contents


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_EDGES", 150)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 2000)


@pytest.fixture
def graph(tmp_path):
    arrays = save_arrays(tmp_path / "input", untidy_graph())
    return {"arrays": str(arrays), "undirected": True, "partitioner": "hash", "partitions": 3}


@pytest.fixture
def undisturbed(graph, tmp_path):
    return contents(open_folder(raygnn.partition(graph=graph, output=tmp_path / "plain/store").path))


def neighbours(store):
    """Return, by input id, each node's degree and the sources and ids of its edges in the store's order."""
    rows, input_id = [], store.input_id()
    for part in store.parts:
        indptr, source, edge_id, degree = (
            np.load(store.path / edge_file(part, 0, array)) for array in ("indptr", "source", "edge_id", "degree")
        )
        pairs = np.split(np.stack([input_id[source], edge_id], 1), indptr[1:-1])
        rows += [(row.tolist(), count) for row, count in zip(pairs, degree, strict=False)]
    return [rows[node] for node in store.global_id()]


def interrupt(monkeypatch, graph, output, partition):
    """Fail at `partition`, and return the list to which later builds add the partitions that they sort."""
    sort, sorted_later = SortPlan.sort, []

    def failing(self, index, *places):
        if index == partition:
            raise OSError(28, "No space left on device")
        return sort(self, index, *places)

    monkeypatch.setattr(SortPlan, "sort", failing)
    with pytest.raises(RunError, match=r"No space left.*The same command resumes") as raised:
        raygnn.partition(graph=graph, output=output)
    assert raised.value.resumable
    monkeypatch.setattr(SortPlan, "sort", lambda self, p, *places: sorted_later.append(p) or sort(self, p, *places))
    return sorted_later


@pytest.mark.parametrize(
    ("partitions", "undirected", "sparse"), [(3, False, False), (3, True, True), (60, True, False)]
)
def test_a_hashed_store_holds_what_an_unpartitioned_one_does(tmp_path, partitions, undirected, sparse):
    graph = untidy_graph(sparse=sparse)
    whole = make_store(tmp_path, graph, undirected=undirected)
    store = make_store(tmp_path, graph, partitions, undirected=undirected, partitioner="hash")
    assert neighbours(store) == neighbours(whole)
    assert (store.x() == graph["x"]).all()
    assert (store.split("train"), store.manifest.notes) == (whole.split("train"), whole.manifest.notes)
    _, source, target = np.array(store.edges()).T
    assert store.manifest.cut == (store.part()[source] != store.part()[target]).sum()
    assert set(contents(open_folder(store.path))) == {*store.manifest.files, MANIFEST}
    assert sorted(entry.name for entry in store.path.parent.iterdir()) == ["input", "store"]


@pytest.mark.parametrize("edges", [0, 420])
def test_one_partition_has_the_same_bytes_with_either_partitioner(tmp_path, edges):
    graph = untidy_graph()
    graph["edge_index"] = graph["edge_index"][:, :edges]
    stores = [make_store(tmp_path, graph, partitioner=name, feature_dtype="bf16") for name in ("hash", "mincut")]
    hashed, plain = (contents(open_folder(store.path)) for store in stores)
    assert hashed | {MANIFEST: b""} == plain | {MANIFEST: b""}
    assert replace(stores[0].manifest, fingerprint=stores[1].manifest.fingerprint) == stores[1].manifest


def test_a_failed_build_resumes_without_its_input(place, graph, undisturbed, monkeypatch):
    sorted_later = interrupt(monkeypatch, graph, place.location, 2)
    assert MANIFEST not in place.names()
    monkeypatch.delattr(ArrayFiles, "open")
    raygnn.partition(graph=graph, output=place.location)
    assert (sorted_later, contents(place)) == ([2], undisturbed)


def test_damaged_pieces_are_made_again(tmp_path, graph, undisturbed, monkeypatch):
    sorted_later = interrupt(monkeypatch, graph, tmp_path / "store", 2)
    work = tmp_path / "store"
    for name in (".raygnn-pieces/runs/0/0-149", "parts/0/edges/0/source.npy", "parts/1/nodes/0/x.npy"):
        (work / name).write_bytes((work / name).read_bytes()[:-1])
    store = raygnn.partition(graph=graph, output=tmp_path / "store")
    assert (sorted_later, contents(open_folder(store.path))) == ([0, 2], undisturbed)


@pytest.mark.parametrize(
    ("place", "other"),
    [("local", {"undirected": False}), pytest.param("s3", {"partitions": 5}, marks=pytest.mark.slow)],
    indirect=["place"],
)
def test_pieces_of_another_build_are_not_used(place, graph, undisturbed, monkeypatch, other):
    interrupt(monkeypatch, graph | other, place.location, 4 if "partitions" in other else 2)
    raygnn.partition(graph=graph, output=place.location)
    assert contents(place) == undisturbed


@pytest.mark.slow
def test_a_driver_killed_while_reading_keeps_its_runs(tmp_path, graph, undisturbed, monkeypatch):
    code = (
        "import os, sys, raygnn; from raygnn.graph.format import chunks; from raygnn.graph.build.hashed import shuffle;"
        "chunks.CHUNK_EDGES, grouped = 150, shuffle.grouped;"
        "shuffle.grouped = lambda *edges: os.kill(os.getpid(), 9) if edges[2][0] else grouped(*edges);"
        f"raygnn.partition(graph={graph}, output=sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "store"], timeout=120).returncode == -9
    (run,) = tmp_path.glob("store/.raygnn-pieces/runs/0/*")
    written = run.stat().st_mtime_ns
    interrupt(monkeypatch, graph, tmp_path / "store", 0)
    assert run.stat().st_mtime_ns == written
    assert contents(open_folder(raygnn.partition(graph=graph, output=tmp_path / "store").path)) == undisturbed
    assert not list(tmp_path.rglob(".*"))


def test_the_number_of_partitions_can_follow_from_the_graph(place, graph, undisturbed):
    seen, said = [], []
    request = StoreRequest(
        load_spec({"graph": graph | {"partitions": "auto", "cache_dir": place.location}}).graph, Task()
    )
    store = request.obtain(lambda size: seen.append(size) or 3, said.append)
    location, manifest = store.location, store.manifest
    assert contents(open_folder(location)) == undisturbed
    assert len(place.sizes()) == len(undisturbed)
    assert seen[0].nodes == 90 and manifest.edges < seen[0].edges <= 2 * 420
    assert request.obtain(lambda _: 3, said.append).location == location and said[-1].startswith("Reusing")


def test_bad_input_is_named_and_leaves_nothing(tmp_path, graph):
    arrays = untidy_graph()
    arrays["edge_index"][0, 400] = 90
    save_arrays(graph["arrays"], arrays)
    with pytest.raises(InputError, match="edge 400 of edge_index"):
        raygnn.partition(graph=graph, output=tmp_path / "store")
    assert [entry.name for entry in tmp_path.iterdir()] == ["input"]
