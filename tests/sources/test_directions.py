"""The reverse edge types that a task needs, and the weights and features of merged duplicate edges."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.data import Data, HeteroData
from torch_geometric.transforms import ToUndirected

from raygnn import InputError
from raygnn.graph.format import chunks
from raygnn.graph.format.build_config import BuildConfig
from raygnn.graph.format.schema import EdgeName
from raygnn.sources.readers import choose_source
from raygnn.spec.graph import Graph
from tests.support.graphs import make_store, untidy_graph
from tests.support.steps import new_steps


def typed(*edge_types):
    data = HeteroData()
    data["user"].y = torch.arange(6) % 2
    for each in edge_types:
        data[tuple(each.split())].edge_index = torch.tensor([[0, 1, 2], [1, 2, 4]])
    return data


def relations(store):
    return [name.relation for name in store.manifest.edge_names]


@pytest.mark.parametrize(
    ("edge_types", "task", "added"),
    [
        (["user buys shop"], {}, ["rev_buys"]),
        (["user follows user", "user buys shop", "shop in city"], {}, ["rev_buys", "rev_in"]),
        (["shop serves user", "shop in city", "brand makes shop"], {}, ["rev_in"]),
        (["shop serves user", "user follows user"], {}, []),
        (["user buys shop", "user follows user"], {"name": "link_prediction", "target": "buys"}, ["rev_buys"]),
    ],
)
def test_every_type_gets_a_path_to_those_that_the_task_is_about(tmp_path, edge_types, task, added):
    given = [each.split()[1] for each in edge_types]
    store = make_store(tmp_path, data=typed(*edge_types), task=task)
    assert relations(store) == given + added
    assert any(f"Added the reverse edges {', '.join(added)}," in note for note in store.manifest.notes) == bool(added)
    for name in added:
        forward, reverse = (store.edges(relations(store).index(each)) for each in (name.removeprefix("rev_"), name))
        assert reverse == [(edge, target, source) for edge, source, target in forward]
    assert relations(make_store(tmp_path, data=typed(*edge_types), task=task, undirected=False)) == given


def test_tables_get_the_reverse_that_undirected_gives(tmp_path):
    users = {"path": pd.DataFrame({"id": [1, 2, 3], "label": [0, 1, 0]}), "label": "label"}
    buys = {"path": pd.DataFrame({"source": [1, 3], "target": [7, 8]}), "source_type": "user", "target_type": "shop"}
    graph = {"node_types": {"user": users, "shop": {}}, "edge_types": {"buys": buys}}
    ours, expected = (make_store(tmp_path, undirected=given, **graph) for given in (None, True))
    assert ours.manifest.edge_types == expected.manifest.edge_types and ours.edges(1) == expected.edges(1)


def test_a_trained_model_decides_the_edge_types_of_a_new_graph(tmp_path):
    def names(data, trained):
        with choose_source(Graph.model_construct(), BuildConfig(), data, trained_edges=trained).open(
            new_steps(tmp_path)
        ) as graph:
            return [each.name for each in graph.edges]

    buys, serves, plain = (
        EdgeName("user", "buys", "shop"),
        EdgeName("shop", "in", "city"),
        EdgeName("node", "to", "node"),
    )
    trained = [buys, serves, serves.reversed()]
    assert names(typed("user buys shop", "shop in city"), trained) == trained
    data = Data(edge_index=torch.tensor([[0, 1, 2], [1, 0, 3]]), edge_type=torch.arange(3), y=torch.arange(4))
    assert names(data, [plain]) == [plain]


def test_a_target_type_without_edges_is_refused(tmp_path):
    with pytest.raises(InputError, match="no edge type has 'user' at either end"):
        make_store(tmp_path, data=typed("shop in city"))
    assert relations(make_store(tmp_path, data=typed("shop in city"), undirected=False)) == ["in"]


@pytest.mark.parametrize("partitioner", ["mincut", "hash"])
def test_merged_repeats_are_summed_as_in_pyg(tmp_path, monkeypatch, partitioner):
    monkeypatch.setattr(chunks, "CHUNK_EDGES", 37)
    graph, random = untidy_graph(nodes=20, edges=150), np.random.default_rng(0)
    graph |= {"edge_weight": random.integers(9, size=150) / 2, "edge_attr": random.integers(-9, 9, (150, 2)) / 4}
    expected = ToUndirected()(Data(**{name: torch.as_tensor(array) for name, array in graph.items()}))
    summed, first = (
        make_store(tmp_path, graph, 2, undirected=True, partitioner=partitioner, **keys).edges(0, "weight", "edge_attr")
        for keys in ({}, {"merge_repeats": "first"})
    )
    columns = *expected.edge_index, expected.edge_weight, expected.edge_attr
    assert sorted(row[1:] for row in summed) == list(zip(*(each.tolist() for each in columns), strict=True))
    assert [row[3:] for row in first] == [
        (graph["edge_weight"][edge], graph["edge_attr"][edge].tolist()) for edge, *_ in summed
    ]


def test_merged_repeats_sum_their_scaled_features_and_keep_their_own_labels(tmp_path):
    rows = {"source": [0, 1, 0, 1], "target": [1, 0, 1, 2], "amount": [10, 20, 40, 70], "label": [1.0, 5.0, 2.0, 3.0]}
    edges = {"path": pd.DataFrame(rows), "features": "amount", "scale": "standard"}
    apart, merged = (
        make_store(tmp_path, edges=edges, undirected=given, task="edge_regression", split={"train": 1})
        for given in (False, True)
    )
    scaled = [row[3][0] for row in apart.edges(0, "edge_attr")]
    assert [row[3][0] for row in merged.edges(0, "edge_attr")] == pytest.approx([sum(scaled[:3])] * 2 + scaled[3:] * 2)
    assert merged.seeds("train", "y").ravel().tolist() == rows["label"]
