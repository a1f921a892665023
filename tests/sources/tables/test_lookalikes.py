"""Real label leaks, splits and times are told apart from columns that only resemble them."""

import json

import numpy as np
import pandas as pd
import pytest
import yaml

import raygnn
from raygnn.api.starter import write_starter
from raygnn.graph.format.manifest import Targets
from raygnn.sources.stores.request import StoreRequest
from raygnn.sources.trained import TrainedGraph
from raygnn.spec.errors import InputError
from raygnn.spec.loading.loader import load_spec
from raygnn.tasks.classes import positive_class
from tests.support.graphs import make_store

RANDOM = np.random.default_rng(0)
ROWS = 60
Y, SOURCE, TARGET = np.arange(ROWS) % 2, np.arange(ROWS), RANDOM.permutation(ROWS)
X = RANDOM.standard_normal((ROWS, 2)).astype(np.float32)
WORDS = np.resize(["train", "train", "val", "test"], ROWS)


def table(path, columns):
    pd.DataFrame(columns).to_csv(path, index=False)
    return path


def edges(folder, **columns):
    return table(folder / "edges.csv", {"source": SOURCE, "target": TARGET, **columns})


def node_store(folder, columns=None, edge_columns=None, features=("a",), task=None, edge_keys=None, **graph):
    nodes = table(folder / "nodes.csv", {"id": SOURCE, "label": Y, "a": X[:, 0], **(columns or {})})
    links = {"path": edges(folder, **(edge_columns or {})), **(edge_keys or {})}
    return make_store(folder, nodes={"path": nodes, "features": list(features)}, edges=links, task=task, **graph)


def sizes(store):
    return [store.manifest.targets.size(split) for split in ("train", "val", "test")]


def guessed(folder, edge_columns, node_columns=None, label=None):
    nodes = node_columns and str(table(folder / "nodes.csv", node_columns))
    write_starter(folder / "job.yaml", nodes, str(table(folder / "edges.csv", edge_columns)), label)
    return yaml.safe_load((folder / "job.yaml").read_text())["graph"]


def test_a_number_may_be_a_function_of_x_but_not_a_column_of_it(tmp_path):
    arrays = {"x": X, "edge_index": np.stack([SOURCE, TARGET])}
    assert sizes(make_store(tmp_path, arrays | {"y": 3 * X[:, 0] + 1}, task="node_regression")) == [36, 12, 12]
    with pytest.raises(InputError, match="column 1 of 'x'"):
        make_store(tmp_path, arrays | {"y": X[:, 1]}, task="node_regression")


def test_the_labels_name_with_gaps_is_not_a_feature(tmp_path):
    names = np.where(SOURCE % 7 == 0, "", np.array(["ok", "bad"])[Y])
    with pytest.raises(InputError, match="among the features, as 'name'"):
        node_store(tmp_path, {"name": names}, features=["a.."])


def test_flags_for_an_edges_classes_are_withheld(tmp_path):
    label = SOURCE % 3
    path = edges(tmp_path, label=label, first=1 * (label == 0), second=1 * (label == 1), amount=X[:, 0])
    store = make_store(tmp_path, edges={"path": path, "features": ["first.."]}, task="edge_classification")
    assert [group.name for group in store.manifest.targets.edges.features] == ["amount"]


@pytest.mark.parametrize("columns", [{"type": WORDS}, {f"{each}_mask_0": each == WORDS for each in set(WORDS)}])
def test_a_split_under_another_name_is_kept(tmp_path, columns):
    assert list(node_store(tmp_path, columns).split("test")) == list(range(3, ROWS, 4))


def test_a_single_mask_like_column_is_refused_as_ambiguous(tmp_path):
    with pytest.raises(InputError, match="call it train_mask"):
        node_store(tmp_path, {"train": SOURCE < 40})


def test_words_and_constants_are_not_times(tmp_path):
    assert node_store(tmp_path, {"time": np.resize(["Lunch", "Dinner"], ROWS)}).manifest.targets.time is None
    store = make_store(tmp_path, edges=edges(tmp_path, date="2024-01-31"), task="link_prediction")
    assert store.manifest.targets.time is None


def test_labels_of_one_day_are_split_at_random(tmp_path):
    store = node_store(tmp_path, {"time": 30}, {"time": SOURCE})
    assert sizes(store) == [36, 12, 12] and store.manifest.targets.time


def test_times_on_one_side_only_are_refused_as_ambiguous(tmp_path):
    with pytest.raises(InputError, match=r"graph.edges.time: .* has 'time'"):
        node_store(tmp_path, {"time": SOURCE}, {"time": SOURCE}, edge_keys={"features": ["time"]})
    with pytest.raises(InputError, match=r"graph.nodes.time: .* has 'year'"):
        node_store(tmp_path, {"year": SOURCE}, {"year": SOURCE}, edge_keys={"time": "year"})


def test_edges_that_only_leave_the_labelled_nodes_are_refused_as_ambiguous(tmp_path):
    tables = {"label": np.where(SOURCE < 30, Y, None)}, {"source": SOURCE % 30, "target": 30 + TARGET % 30}
    with pytest.raises(InputError, match="no labelled node is a target"):
        node_store(tmp_path, *tables)
    assert sizes(node_store(tmp_path, *tables, undirected=False)) == [18, 6, 6]


def test_a_negative_label_within_a_given_split_is_refused_as_ambiguous(tmp_path):
    arrays = {"x": X, "y": SOURCE % 3 - 1, "edge_index": np.stack([SOURCE, TARGET]), "train_mask": SOURCE < 40}
    with pytest.raises(InputError, match="Add 1 to every label"):
        make_store(tmp_path, arrays)


def test_rows_marked_n_are_not_links(tmp_path):
    path = edges(tmp_path, label=np.array(["N", "Y"])[Y])
    assert sum(sizes(make_store(tmp_path, edges=path, task="link_prediction"))) == ROWS // 2


def test_true_is_the_class_1_and_json_ids_may_be_floats(tmp_path):
    (tmp_path / "x.json").write_text(json.dumps({f"{at}.0": row for at, row in enumerate(X.tolist())}))
    labels = {"label": np.resize(["0", "1", "False", "True"], ROWS)}
    store = node_store(tmp_path, labels, features=[{"path": tmp_path / "x.json"}])
    assert store.manifest.targets.classes == [0, 1] and np.array_equal(store.x(), X)


def test_a_new_graph_whose_categories_are_all_empty_is_refused(tmp_path):
    def obtain(kinds, feature, trained=None):
        nodes = table(tmp_path / "nodes.csv", {"id": range(120), "label": np.tile(Y, 2), "kind": kinds})
        spec = load_spec({"graph": {"nodes": {"path": nodes, "features": [feature]}, "edges": edges(tmp_path)}})
        return StoreRequest(spec.graph, spec.task, trained=trained).obtain(lambda _: 1, print).manifest

    trained = TrainedGraph.of(obtain(np.resize(list("abc"), 120), "kind"))
    with pytest.raises(InputError, match="'kind' is empty in every row"):
        obtain("", "kind", trained)
    assert obtain("", {"column": "kind", "encoding": "category"}, trained).node_types[0].features.width == 3


def test_two_spellings_of_an_id_or_a_relation_are_refused(tmp_path):
    path = table(tmp_path / "names.csv", {"source": ["caf\u00e9", "cafe\u0301"], "target": "b", "r": ["buys", "Buys"]})
    with pytest.raises(InputError, match="another Unicode form"):
        make_store(tmp_path, edges=path, task="link_prediction")
    with pytest.raises(InputError, match="'buys' is written 'Buys'"):
        make_store(tmp_path, edges={"path": path, "relation": "r"}, task="link_prediction")


@pytest.mark.parametrize("classes", [["negative", "positive"], ["N", "Y"]])
def test_the_positive_class_is_true_only_beside_false(classes):
    shares = [0.9, 0.1] if classes == [1, 2] else [0.1, 0.9]
    assert positive_class(None, Targets(0, classes, {}, "class", mean=shares)) == 1


def test_init_finds_the_ends_behind_other_columns(tmp_path):
    columns = {"tx_id": SOURCE, "timestamp": SOURCE, "amount": X[:, 0], "sender": SOURCE, "receiver": TARGET}
    table = guessed(tmp_path, columns)["edges"]
    assert (table["source"], table["target"], table["time"]) == ("sender", "receiver", "timestamp")


def test_init_skips_an_id_that_numbers_the_rows(tmp_path):
    graph = guessed(tmp_path, {"resultId": SOURCE, "raceId": SOURCE % 7, "driverId": SOURCE % 11})
    assert list(graph["node_types"]) == ["race", "driver"]


def test_init_drops_a_copy_of_the_label_in_a_small_table_and_leaves_an_unclear_split_open(tmp_path):
    ids, y = SOURCE[:12], Y[:12]
    nodes = {"id": ids, "label": y, "name": np.array(["ok", "bad"])[y], "a": X[:12, 0], "split": ids % 3}
    graph = guessed(tmp_path, {"source": ids, "target": ids[::-1]}, nodes)
    assert (graph["nodes"]["features"], graph["ignore"]) == (["a"], ["name"])


@pytest.mark.parametrize("rare", range(5))
def test_a_random_split_gives_training_the_only_row_of_a_second_class(rare):
    nodes = pd.DataFrame({"id": range(5), "label": np.arange(5) == rare})
    edges = pd.DataFrame({"source": range(4), "target": range(1, 5)})
    piece = raygnn.sample(graph={"nodes": nodes, "edges": edges}, seeds=5)
    assert sorted(piece.y[piece.train_mask].tolist()) == [0, 0, 1]
    assert piece.val_mask.sum() == piece.test_mask.sum() == 1
