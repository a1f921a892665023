import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.utils import k_hop_subgraph

import raygnn
from tests.support.graphs import make_store, untidy_graph
from tests.support.tables import write


@pytest.fixture(scope="module")
def arrays():
    return untidy_graph(nodes=400, edges=1200)


@pytest.fixture(scope="module")
def store(arrays, tmp_path_factory):
    return make_store(tmp_path_factory.mktemp("store"), arrays, 3).path


def test_every_neighbour_is_pygs_own_neighbourhood(arrays, store):
    piece = raygnn.sample(store, seeds=[17, 3], num_neighbors=[-1, -1])
    ids, edge_index = np.array(piece.node_id), torch.from_numpy(arrays["edge_index"])
    nodes, edges, _, _ = k_hop_subgraph([17, 3], 2, edge_index, directed=True)
    assert isinstance(piece, Data) and piece.validate()
    assert (set(ids[: piece.batch_size]), sorted(ids)) == ({17, 3}, nodes.tolist())
    assert sorted(ids[piece.edge_index].T.tolist()) == sorted(edges.T.tolist())
    assert (piece.x.numpy() == arrays["x"][ids]).all()
    assert (piece.train_mask.numpy() == np.isin(ids, arrays["train_idx"])).all()
    assert (piece.y.numpy() == arrays["y"][ids])[piece.train_mask | piece.val_mask | piece.test_mask].all()


def test_a_seed_decides_the_sample(store):
    first, again, other = (raygnn.sample(store, seeds=20, num_neighbors=[2], seed=seed) for seed in (1, 1, 2))
    assert first.node_id == again.node_id != other.node_id
    assert first.batch_size == 20 and torch.bincount(first.edge_index[1]).max() == 2


def test_a_typed_graph_gives_hetero_data():
    data = HeteroData()
    data["user"].x, data["user"].y, data["item"].num_nodes = torch.eye(5), torch.arange(5) % 2, 3
    data["item", "sold to", "user"].edge_index = torch.tensor([[0, 1, 2], [4, 4, 0]])
    piece = raygnn.sample(data, seeds=[4])
    assert (piece["user"].x.tolist(), sorted(piece["item"].node_id)) == ([[0, 0, 0, 0, 1]], [0, 1])
    assert piece["item", "sold to", "user"].num_edges == 2


def test_seeds_as_a_numpy_count_or_under_the_jobs_id_column(store, tmp_path):
    assert raygnn.sample(store, seeds=np.int64(3)).batch_size == 3
    write(tmp_path, {"nodes": "user,label\na,0\nb,1\n", "edges": "source,target\na,b\n", "seeds": "user\nb\n"})
    graph = {"nodes": {"path": tmp_path / "nodes", "id": "user"}, "edges": tmp_path / "edges"}
    assert raygnn.sample(graph=graph, seeds=tmp_path / "seeds").node_id == ["b", "a"]


def test_bad_seeds(store):
    for seeds, message in ((0, "from 1 up"), (["nobody"], "nobody"), (pd.DataFrame({"id": [1]}), "column of ids")):
        with pytest.raises(raygnn.InputError, match=message):
            raygnn.sample(store, seeds=seeds)
