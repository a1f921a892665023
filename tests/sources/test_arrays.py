import re

import numpy as np
import pytest
import torch
from torch_geometric.data import Data, HeteroData

import raygnn
from raygnn import InputError
from tests.support.graphs import StoreContents, make_store, untidy_graph


def contents(store):
    return store.edges(), store.x().tolist(), [store.split(name) for name in ("train", "val", "test", "other")]


def test_npy_npz_and_data_objects_give_the_same_store(tmp_path):
    graph = untidy_graph(sparse=True)
    expected = contents(make_store(tmp_path, graph, 2))
    masks = {f"{name}_mask": np.isin(np.arange(90), graph.pop(f"{name}_idx")) for name in ("train", "val", "test")}

    odd = {"x": np.asfortranarray(graph["x"], float), "edge_index": graph["edge_index"].T.astype(">u2")}
    np.savez_compressed(tmp_path / "g.npz", **odd, **masks, y=np.where(graph["y"] < 0, np.nan, graph["y"])[:, None])
    assert (
        contents(StoreContents(raygnn.partition(graph={"arrays": tmp_path / "g.npz"}, output=tmp_path / "a").path))
        == expected
    )

    data = Data(**{name: torch.as_tensor(array) for name, array in (graph | masks).items()})
    assert contents(StoreContents(raygnn.partition(data, output=tmp_path / "b").path)) == expected
    data.x = data.x.to_sparse()
    assert contents(StoreContents(raygnn.partition(data, output=tmp_path / "c").path)) == expected


def test_fractions_are_seeded_and_take_only_labelled_nodes(tmp_path):
    graph = untidy_graph()
    one, again, other = (make_store(tmp_path, graph, split={"val": 0.2, "test": 0.4, "seed": s}) for s in (1, 1, 2))
    assert one.split("train") == again.split("train") != other.split("train")
    assert [len(one.split(name)) for name in ("train", "val", "test")] == [34, 17, 34]
    assert set(one.split("other").values()) == {None}


def test_a_pyg_data_set_with_transforms(tmp_path):
    store = make_store(
        tmp_path, pyg={"dataset": "KarateClub", "transforms": ["AddSelfLoops", {"Constant": {"value": 2}}]}
    )
    assert (store.manifest.nodes, store.manifest.edges, len(store.split("train"))) == (34, 156 + 34, 4)
    assert (store.x()[:, -1] == 2).all()


def test_the_synthetic_graph_has_hubs_and_communities(tmp_path):
    store = make_store(tmp_path, synthetic={"nodes": 5000, "degree": 10, "classes": 5}, split={"train": 1})
    _, source, target = np.array(store.edges()).T
    y = np.array(list(store.split("train").values()))
    assert 9 < len(source) / 5000 <= 10 and np.bincount(target).max() > 150
    assert (y[source] == y[target]).mean() == pytest.approx(0.85 + 0.15 / 5, abs=0.02)


def with_nan():
    x = np.ones((90, 3))
    x[7, 2] = np.nan
    return x


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": None}, "has no array y"),
        ({"x": with_nan()}, "x[7, 2] is missing or NaN"),
        ({"x": np.array([{}] * 90)}, "x.npy is cut short, or holds Python objects"),
        ({"edge_index": np.array([[0, 1, 2], [1, 90, 0]])}, "edge 1 of edge_index is 1 -> 90"),
        ({"edge_index": np.ones((2, 3))}, "must be integers of shape [2, edges]"),
        ({"y": np.zeros(89, int)}, "one class for each of the 90 rows"),
        ({"y": np.full(90, 0.5)}, "y holds 0.5, which is not a class"),
        ({"y": np.full(90, -1)}, "no node has a label"),
        ({"test_idx": np.array([90])}, "test_idx must hold integers from 0 to 89"),
        ({"test_idx": np.arange(90)}, "test_idx shares 60 nodes"),
    ],
)
def test_bad_arrays_are_refused(tmp_path, change, message):
    graph = {name: array for name, array in (untidy_graph() | change).items() if array is not None}
    with pytest.raises(InputError, match=re.escape(message)):
        make_store(tmp_path, graph)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        ({"graph": {"pyg": {"dataset": "Planetod"}}}, "Did you mean 'Planetoid'"),
        ({"graph": {"pyg": {"dataset": "Planetoid"}}}, "Planetoid failed with TypeError"),
        ({"graph": {"store": "/"}}, "is not a store|partitioned already"),
        (HeteroData(), "has no edge types"),
        (3, "not a int"),
    ],
    ids=range(5),
)
def test_bad_pyg_input_is_refused(tmp_path, job, message):
    with pytest.raises(InputError, match=message):
        raygnn.partition(job, output=tmp_path / "store")
