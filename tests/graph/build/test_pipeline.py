"""The build as steps of tasks: its result whoever runs them, and how it resumes."""

import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest

import raygnn
from raygnn import InputError, RunError
from raygnn.graph.dataflow import pieces, runner, steps
from raygnn.graph.dataflow.runner import ThreadRunner
from raygnn.graph.format import chunks
from raygnn.graph.format.manifest import MANIFEST, edge_file
from raygnn.sources.stores.request import BuildWorkers, StoreRequest
from raygnn.spec.loading.loader import load_spec
from raygnn.spec.task import Task
from raygnn.storage.locations import open_folder
from tests.support.graphs import make_store, save_arrays, untidy_graph
from tests.support.places import contents
from tests.support.steps import PicklingRunner


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_EDGES", 150)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 2000)
    monkeypatch.setattr(pieces, "INLINE_BYTES", 800)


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


def interrupt(monkeypatch, graph, output, piece):
    """Fail at a piece whose name begins so. Return the pieces that were written, and a list of those written later."""
    write, before, later = steps.write_piece, [], []

    def failing(folder, name, outputs):
        if name.startswith(piece):
            raise OSError(28, "No space left on device")
        before.append(name)
        return write(folder, name, outputs)

    monkeypatch.setattr(steps, "write_piece", failing)
    with pytest.raises(RunError, match=r"No space left.*The same command resumes") as raised:
        raygnn.partition(graph=graph, output=output)
    assert raised.value.resumable
    monkeypatch.setattr(steps, "write_piece", lambda *given: later.append(given[1]) or write(*given))
    return before, later


@pytest.mark.parametrize("source", ["arrays", "synthetic"])
def test_the_store_is_the_same_whoever_runs_the_tasks(tmp_path, graph, monkeypatch, source):
    monkeypatch.setattr(runner, "SMALL_STEP_BYTES", 0)
    graph = graph if source == "arrays" else {"synthetic": {"nodes": 300, "degree": 6, "features": 5}}
    spec, stores = load_spec({"graph": graph | {"partitioner": "mincut"}}).graph, []
    for each in (ThreadRunner(1), ThreadRunner(4), PicklingRunner()):
        place, workers = open_folder(tmp_path / str(len(stores))), BuildWorkers(lambda _, e=each: nullcontext(e))
        StoreRequest(spec, Task(), workers=workers).write(place, 3, print, overwrite=False).close()
        stores.append(contents(place))
    assert stores[0] == stores[1] == stores[2]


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


@pytest.mark.parametrize(
    ("place", "piece"),
    [
        *(("local", each) for each in ("sorting-the-edges-1/1", "numbering", "grouping-the-features", "writing")),
        ("s3", "grouping-the-features"),
    ],
    indirect=["place"],
)
def test_a_failed_build_repeats_no_finished_task(place, graph, undisturbed, monkeypatch, piece):
    before, later = interrupt(monkeypatch, graph, place.location, piece)
    assert MANIFEST not in place.names()
    raygnn.partition(graph=graph, output=place.location)
    assert contents(place) == undisturbed
    tasks = [name for name in later if not name.endswith(".footers")]
    assert tasks[0].startswith(piece) and not {*before} & {*tasks}


def test_a_damaged_piece_is_made_again(tmp_path, graph, undisturbed, monkeypatch):
    _, later = interrupt(monkeypatch, graph, tmp_path / "store", "sorting")
    file = tmp_path / "store/.raygnn-pieces/reading-the-edges-1/1"
    file.write_bytes(b"\xff" + file.read_bytes()[1:])
    store = raygnn.partition(graph=graph, output=tmp_path / "store")
    assert contents(open_folder(store.path)) == undisturbed
    assert [name for name in later if name.startswith("reading-the-edges-1/")] == ["reading-the-edges-1/1"]


def test_a_lost_piece_whose_input_is_gone_starts_the_build_again(tmp_path, graph, undisturbed, monkeypatch, capsys):
    interrupt(monkeypatch, graph, tmp_path / "store", "numbering")
    (tmp_path / "store/.raygnn-pieces/sorting-the-edges-1/0").unlink()
    assert contents(open_folder(raygnn.partition(graph=graph, output=tmp_path / "store").path)) == undisturbed
    assert "starts again" in capsys.readouterr().out


def test_a_file_that_was_cut_short_is_written_again(tmp_path, graph, undisturbed, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RunError, match="resumes"):
        patch.setattr("raygnn.graph.build.publishing.encode_manifest", lambda _: (tmp_path / "none").read_bytes())
        raygnn.partition(graph=graph, output=tmp_path / "store")
    (tmp_path / "store/parts/1/nodes/0/x.npy").write_bytes(b"")
    assert contents(open_folder(raygnn.partition(graph=graph, output=tmp_path / "store").path)) == undisturbed


@pytest.mark.parametrize(
    ("place", "other"),
    [
        ("local", {"undirected": False}),
        ("local", {"partitions": 5}),
        pytest.param("s3", {"partitions": 5}, marks=pytest.mark.slow),
    ],
    indirect=["place"],
)
def test_pieces_of_another_build_are_not_used(place, graph, undisturbed, monkeypatch, other):
    interrupt(monkeypatch, graph | other, place.location, "writing")
    raygnn.partition(graph=graph, output=place.location)
    assert contents(place) == undisturbed


@pytest.mark.slow
def test_a_killed_build_leaves_no_store_and_the_next_keeps_its_pieces(tmp_path, graph, undisturbed, monkeypatch):
    code = (
        "import os, sys, raygnn; from raygnn.graph.format import chunks; from raygnn.graph.dataflow import adjacency;"
        "chunks.CHUNK_EDGES, chunks.CHUNK_BYTES, adjacency._sorted = 150, 2000, lambda *_: os.kill(os.getpid(), 9);"
        f"raygnn.partition(graph={graph}, output=sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path / "store"], timeout=120).returncode == -9
    assert [entry.name for entry in (tmp_path / "store").iterdir()] == [".raygnn-pieces"]
    before, _ = interrupt(monkeypatch, graph, tmp_path / "store", "numbering")
    assert before[0].startswith("sorting")
    assert contents(open_folder(raygnn.partition(graph=graph, output=tmp_path / "store").path)) == undisturbed
    assert not list(tmp_path.rglob(".*"))


def test_a_task_that_exceeds_memory_per_node_is_refused(tmp_path, graph, monkeypatch):
    monkeypatch.setattr(runner, "SMALL_STEP_BYTES", 0)
    with pytest.raises(InputError, match=r"needs 250MB on one node.*200MB at most.*resources\.memory_per_node"):
        raygnn.partition(graph=graph, resources={"memory_per_node": "200MB"}, output=tmp_path / "store")
    assert not (tmp_path / "store").exists()


def test_a_build_that_lacked_memory_half_way_resumes(tmp_path, graph, undisturbed, monkeypatch, capsys):
    def refuse(*_):
        raise runner.too_large("numbering the nodes", 2, 1)

    with monkeypatch.context() as patch, pytest.raises(InputError, match="then resumes from the pieces"):
        patch.setattr("raygnn.graph.build.builder.number_nodes", refuse)
        raygnn.partition(graph=graph, output=tmp_path / "store")
    assert contents(open_folder(raygnn.partition(graph=graph, output=tmp_path / "store").path)) == undisturbed
    assert "Resuming" in capsys.readouterr().out


def test_pieces_that_outlast_a_published_store_are_removed(tmp_path, graph, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RunError, match="resumes"):
        patch.setattr("raygnn.graph.build.publishing.open_store", lambda _: (tmp_path / "none").read_bytes())
        raygnn.partition(graph=graph, output=tmp_path / "store")
    raygnn.partition(graph=graph, output=tmp_path / "store")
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
    assert seen[0].nodes == 90 and seen[0].edges == manifest.edges
    assert request.obtain(lambda _: 3, said.append).location == location and said[-1].startswith("Reusing")


def test_bad_input_is_named_and_leaves_nothing(tmp_path, graph):
    arrays = untidy_graph()
    arrays["edge_index"][0, 400] = 90
    save_arrays(graph["arrays"], arrays)
    with pytest.raises(InputError, match="edge 400 of edge_index"):
        raygnn.partition(graph=graph, output=tmp_path / "store")
    assert [entry.name for entry in tmp_path.iterdir()] == ["input"]
