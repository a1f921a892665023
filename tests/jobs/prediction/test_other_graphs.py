"""A new graph for a trained model takes the trained graph's conventions, or is refused."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from torch_geometric.data import Data
from torch_geometric.utils import to_undirected

import raygnn
from tests.support.scored import LOCAL, random_job


def scores(predictions):
    return np.stack(predictions.to_pandas()["scores"])


def changed(graph, table, **keys):
    return graph | {table: graph[table] | keys}


def edited(graph, table, change):
    return changed(graph, table, path=change(pd.read_csv(graph[table]["path"])))


def refused(run, message, graph, **keys):
    with pytest.raises(raygnn.InputError, match=message):
        raygnn.predict(run, output=run.path.parent / "refused", graph=graph, **keys)


def forget_conventions(run):
    file = run.path / "model/model.json"
    file.write_text(json.dumps({k: v for k, v in json.loads(file.read_text()).items() if k != "conventions"}))


def test_open_keys_are_the_trained_graphs_and_contradictions_are_refused(tmp_path):
    job, bare = random_job(tmp_path, sampler="weighted", undirected=True, merge_repeats="first", feature_dtype="fp16")
    job["graph"]["nodes"] = bare["nodes"] | {"match_case": True}
    run = raygnn.train(job)
    np.testing.assert_allclose(
        scores(raygnn.predict(run, output=tmp_path / "same", graph=bare)), scores(run.predictions), atol=1e-6
    )
    refused(run, "graph.undirected: the model was trained with .* in both directions", bare | {"undirected": False})
    refused(
        run, "graph.merge_repeats is 'sum', and the model was trained with 'first'", bare | {"merge_repeats": "sum"}
    )
    refused(run, "graph.feature_dtype is 'fp32'", bare | {"feature_dtype": "fp32"})
    refused(run, "graph.nodes.match_case is false", changed(bare, "nodes", match_case=False))
    refused(run, "graph.nodes.na_values: the model knows red", changed(bare, "nodes", na_values=["red"]))
    refused(run, "graph.edges.time: the model was trained on edges without", changed(bare, "edges", time="moment"))
    refused(run, "none of the values of colour", edited(bare, "nodes", lambda t: t.assign(colour=t["colour"] + "ish")))
    refused(run, "no edges|has no rows", edited(bare, "edges", lambda table: table[:0]))

    # Two nights of warm starts, whose jobs state none of it.
    for night in ("tuesday", "wednesday"):
        training = job["training"] | {"init_from": run.path}
        later = raygnn.train(job | {"graph": bare, "training": training, "output": tmp_path / night})
        assert later.result["graph"]["edges"] == run.result["graph"]["edges"] == 640
        run = later


def test_edges_that_are_listed_in_both_directions_count_as_undirected(tmp_path):
    torch.manual_seed(0)
    x, once = torch.randn(20, 3), torch.combinations(torch.arange(20))[::3].t()
    keys = {"training": {"epochs": 1}, "model": {"hidden": 4}, "resources": LOCAL}
    run = raygnn.train(Data(x, to_undirected(once), y=torch.arange(20) % 2), output=tmp_path / "both", **keys)
    refused(run, "Set the key to true, or to false", Data(x, once))
    for undirected, edges in ((True, to_undirected(once)), (False, once)):
        overrides = {"graph.undirected": undirected}
        found = raygnn.predict(run, output=tmp_path / f"{undirected}", graph=Data(x, once), overrides=overrides)
        np.testing.assert_allclose(scores(found), run.model(x, edges).softmax(dim=1).detach(), atol=1e-5)

    directed = raygnn.train(Data(x, once, y=torch.arange(20) % 2), output=tmp_path / "once", **keys)
    refused(directed, "made undirected, and the model was trained", Data(x, once), overrides={"graph.undirected": True})


@pytest.mark.slow
def test_a_run_on_a_store_passes_on_what_the_store_shows_and_asks_once_that_is_unknown(tmp_path):
    job, bare = random_job(tmp_path, undirected=True)
    raygnn.partition(graph=job["graph"] | {"partitions": 1}, output=tmp_path / "store")
    run = raygnn.train(job | {"graph": {"store": tmp_path / "store"}})

    def is_as_trained(name, graph):
        found = raygnn.predict(run, output=tmp_path / name, graph=graph)
        return np.allclose(scores(found), scores(run.predictions), atol=1e-6)

    raygnn.partition(graph=bare | {"partitions": 1}, output=tmp_path / "directed")
    refused(run, "Partition again with graph.undirected=true", {"store": tmp_path / "directed"})
    assert is_as_trained("recorded", bare)
    forget_conventions(run)
    assert is_as_trained("from the store", bare)
    shutil.rmtree(tmp_path / "store")
    refused(run, "graph.undirected: the store of .* is gone", bare)
    assert is_as_trained("told", bare | {"undirected": True})


def test_a_run_on_a_store_passes_on_how_its_repeats_were_merged(tmp_path):
    job, bare = random_job(tmp_path, "node_classification", "gcn", "weighted", undirected=True)
    raygnn.partition(graph=job["graph"] | {"partitions": 1, "merge_repeats": "first"}, output=tmp_path / "store")
    run = raygnn.train(job | {"graph": {"store": tmp_path / "store"}})
    assert np.allclose(scores(raygnn.predict(run, output=tmp_path / "same", graph=bare)), scores(run.predictions))
    refused(run, "merge_repeats is 'sum', and the model was trained with 'first'", bare | {"merge_repeats": "sum"})


@pytest.mark.slow
def test_a_lost_store_is_built_again_only_from_the_input_that_it_had(tmp_path):
    job, bare = random_job(tmp_path, cache_dir=tmp_path / "stores")
    first = raygnn.train(job)
    run = raygnn.train(job, training={"init_from": first.path}, output=tmp_path / "later")
    shutil.rmtree(tmp_path / "stores")
    again = raygnn.predict(run, output=tmp_path / "again")
    assert again.to_pandas()["split"].tolist() == run.predictions.to_pandas()["split"].tolist()
    np.testing.assert_allclose(scores(again), scores(run.predictions), atol=1e-6)

    shutil.rmtree(tmp_path / "stores")
    pd.read_csv(bare["edges"]["path"])[1:].to_csv(bare["edges"]["path"], index=False)
    refused(run, "its input has changed since.*--graph", None)
    assert len(raygnn.predict(run, output=tmp_path / "now", graph=bare)) == 40


@pytest.mark.parametrize("embeddings", [0, 4])
def test_new_ids_are_refused_only_where_the_model_has_learned_the_old_ones(tmp_path, embeddings):
    job, bare = random_job(tmp_path)
    run = raygnn.train(job, model={"embeddings": {"node": embeddings}})

    def renamed(ids):
        return ids.where(ids == "n0", "new " + ids)

    new = edited(bare, "nodes", lambda table: table.assign(id=renamed(table["id"])))
    new = edited(new, "edges", lambda table: table[["source", "target"]].apply(renamed))
    if not embeddings:
        found = raygnn.predict(run, output=tmp_path / "new", graph=new)
        np.testing.assert_allclose(scores(found), scores(run.predictions), atol=1e-6)
        return
    refused(run, "a learned embedding for 1 of the 40 ids of node", new)
    with pytest.raises(raygnn.InputError, match=r"or remove training\.init_from"):
        raygnn.train(
            job | {"graph": new, "output": tmp_path / "later"},
            model={"embeddings": {"node": embeddings}},
            training={"init_from": run.path},
        )


def test_reverse_types_separators_and_withheld_columns_are_the_trained_graphs(tmp_path):
    random = np.random.default_rng(0)
    films = pd.DataFrame({"id": range(10), "genres": np.resize(["a|b", "b", "c|a"], 10)})
    ratings = pd.DataFrame({"source": np.arange(200) // 10, "target": np.arange(200) % 10, "at": range(200)})
    ratings["stars"] = random.integers(1, 6, 200)
    ratings["bad"] = ratings["stars"] < 3

    def graph(genres, **keys):
        rates = {"path": ratings, "source_type": "user", "target_type": "film", "features": ["stars"], **keys}
        return {
            "node_types": {"user": {}, "film": {"path": films, "features": [genres]}},
            "edge_types": {"rates": rates},
        }

    trained = graph({"column": "genres", "separator": "|"}, label="bad", time="at", reverse=True)
    keys = {"training": {"epochs": 1, "num_neighbors": [3]}, "resources": LOCAL, "output": tmp_path / "run"}
    run = raygnn.train(graph=trained, task="edge_classification", **keys)
    found = raygnn.predict(run, output=tmp_path / "same", graph=graph("genres"))
    np.testing.assert_allclose(found.to_pandas()["score"], run.predictions.to_pandas()["score"], atol=1e-6)
    refused(run, "graph.edge_types.rates.reverse is false", graph("genres", reverse=False))
    refused(run, "genres.separator is ',', and the model was trained", graph({"column": "genres", "separator": ","}))


def test_a_table_of_which_no_relation_is_known_is_refused(tmp_path):
    job, bare = random_job(tmp_path)

    def with_relations(*names):
        return changed(edited(bare, "edges", lambda t: t.assign(how=np.resize(names, len(t)))), "edges", relation="how")

    run = raygnn.train(job | {"graph": with_relations("knows", "pays")})
    refused(run, "none of the relations 1, 2.*knows, pays", with_relations("1", "2"))


@pytest.mark.parametrize("undirected", [False, True])
def test_the_top_k_has_held_out_links_only_if_they_are_asked_for(tmp_path, undirected):
    run = raygnn.train(job := random_job(tmp_path, "link_prediction", undirected=undirected)[0])
    links = run.predictions.to_pandas()

    def pairs(table, both_ways=False):
        found = set(zip(table["source"], table["target"], strict=True))
        return found | {pair[::-1] for pair in found if both_ways}

    def offered(name, **task):
        """With so large a k, every target that is allowed is offered."""
        top = raygnn.predict(run, output=tmp_path / name, top_k=40, task=task).to_pandas()
        return pairs(top) & pairs(links, undirected)

    assert offered("new") == set()
    assert offered("test", predict="test") == pairs(links[links["split"] == "test"], undirected)
    assert offered("train", predict="train") == pairs(links[links["split"] == "train"], undirected)
    refused(run, "task.predict: with top_k", job["graph"], top_k=3, task={"predict": "test"})
