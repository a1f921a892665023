import json
from contextlib import closing

import pytest
import torch
from torch_geometric.utils import to_undirected

import raygnn
from raygnn import InputError
from raygnn.graph.format import chunks
from raygnn.graph.format.manifest_file import read_manifest
from raygnn.sources.stores.request import StoreRequest
from raygnn.spec.loading.loader import load_spec
from tests.support.graphs import make_store, save_arrays, untidy_graph


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_EDGES", 37)
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 2000)


@pytest.mark.parametrize("partitions", [1, 3, 120])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_store_holds_exactly_its_input(tmp_path, small_chunks, partitions, sparse):
    graph = untidy_graph(sparse=sparse)
    store = make_store(tmp_path, graph, partitions)
    assert store.edges() == [(edge, *ends) for edge, ends in enumerate(graph["edge_index"].T.tolist())]
    assert (store.x() == graph["x"]).all()
    for split in ("train", "val", "test"):
        assert store.split(split) == {node: graph["y"][node] for node in graph[f"{split}_idx"]}
    source, target = store.part()[graph["edge_index"]]
    assert store.manifest.cut == (source != target).sum()


def test_undirected_is_as_in_pyg_and_an_edge_shares_its_id_with_its_reverse(tmp_path, small_chunks):
    graph = untidy_graph()
    store = make_store(tmp_path, graph, 2, undirected=True)
    edges = store.edges()
    assert sorted([s, t] for _, s, t in edges) == to_undirected(torch.as_tensor(graph["edge_index"])).T.tolist()
    assert {(edge, t, s) for edge, s, t in edges} == set(edges)
    assert any("merged repeated edges" in note for note in store.manifest.notes)


def test_a_store_is_reused_until_the_input_changes_or_it_is_damaged(tmp_path):
    folder, graph = tmp_path / "input", untidy_graph()

    def obtain(**keys):
        said, spec = [], load_spec({"graph": {"arrays": folder, "cache_dir": tmp_path / "cache", **keys}})
        with closing(StoreRequest(spec.graph, spec.task).obtain(lambda _: 2, said.append)) as store:
            return store.location, said[-1].split()[0]

    save_arrays(folder, graph)
    path, first = obtain()
    save_arrays(folder, graph)
    assert (first, obtain()) == ("Building", (path, "Reusing"))
    (path / "parts/1/edges/0/source.npy").write_bytes(b"")
    assert obtain() == (path, "Building")
    assert obtain(undirected=True)[0] != path
    graph["x"][3, 3] += 1
    save_arrays(folder, graph)
    assert obtain()[0] != path


def test_partition_replaces_only_a_store_and_only_when_asked(tmp_path):
    def partition(nodes, **options):
        return raygnn.partition(graph={"synthetic": {"nodes": nodes}}, output=tmp_path / "out", **options)

    (tmp_path / "out").mkdir()
    (tmp_path / "out/thesis.tex").touch()
    with pytest.raises(InputError, match="not a store"):
        partition(50, overwrite=True)
    (tmp_path / "out/thesis.tex").unlink()
    assert partition(50) == partition(50)
    with pytest.raises(InputError, match="holds another store"):
        partition(60)
    assert read_manifest(partition(60, overwrite=True).path).nodes == 60


def test_a_store_from_a_later_release_or_a_damaged_one_is_refused(tmp_path):
    file = make_store(tmp_path, untidy_graph()).path / "manifest.json"
    values = json.loads(file.read_text())
    for change, message in (
        ({"version": 3, "checksum": "another"}, "version 3.*Upgrade"),
        ({"version": 3}, "is damaged"),
        ({"targets": 3}, "is damaged"),
    ):
        file.write_text(json.dumps(values | change))
        with pytest.raises(InputError, match=message):
            read_manifest(file.parent)
