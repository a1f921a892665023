"""`task.history`, `model.edge_age` and `task.pair_history`, against what the table of events says."""

import numpy as np
import pandas as pd
import pytest
import torch

import raygnn
from raygnn.graph.format.times import elapsed, encode
from raygnn.sampling.ages import AGE_WIDTH
from raygnn.sampling.schedule.steps import Step
from raygnn.spec.errors import InputError
from raygnn.spec.loading.loader import load_spec
from tests.support.graphs import make_store
from tests.support.messages import (
    EVENTS,
    TASK,
    TEST_FROM,
    USERS,
    VAL_FROM,
    encoded,
    events,
    graph_of,
    store_of,
    with_split,
)
from tests.support.ranks import setup_for

LOCAL = {"executor": "local", "device": "cpu"}


@pytest.mark.parametrize(
    ("edges", "model", "task", "sampling"),
    [
        ({"features": "amount", "reverse": True}, {"name": "gat", "edge_age": True}, {"pair_history": 5}, "recent"),
        ({"weight": "amount"}, {"name": "gcn"}, {"negatives": {"shared": 4, "group": 8}}, "weighted"),
    ],
)
def test_later_links_change_neither_training_nor_earlier_scores(ranks, tmp_path, edges, model, task, sampling):
    """The last training links, and the first validation links, all have the time `VAL_FROM`."""
    train, val = events(300, 0, VAL_FROM + 1, 0), events(90, VAL_FROM, TEST_FROM, 1)
    train.loc[:20, "time"], val.loc[:20, "time"] = VAL_FROM, VAL_FROM
    val.loc[:20, "target"] = (val.source[:21] + 2) % USERS
    other_val = val.assign(target=(val.source + 3) % USERS, amount=100 * val.amount)
    test, other_test = events(90, TEST_FROM, 160, 2), events(200, TEST_FROM, 900, 3)
    training = {"epochs": 3, "batch_size": 64, "num_neighbors": [3, 2], "sampling": sampling, "shards": 1}

    def outcome(val, test, history="all"):
        given = TASK | {"history": history}
        store = store_of(tmp_path, with_split(train, val, test), 1, task=given, **edges)
        found = ranks.train(store, task=given | task, model=model | {"hidden": 8}, training=training)
        return found.losses, found.scores[store.seeds("val", "row")], store.seeds("val", "time")

    losses, scores, times = outcome(val, test)
    later_losses, same_scores, _ = outcome(val, other_test)
    unseen_losses, unseen_scores, _ = outcome(val, test, "train")
    assert losses == later_losses == unseen_losses == outcome(other_val, other_test)[0]
    np.testing.assert_allclose(scores, same_scores, atol=1e-6)
    np.testing.assert_allclose(scores[times == VAL_FROM], unseen_scores[times == VAL_FROM], atol=1e-6)
    assert np.mean(np.abs(scores - unseen_scores)[times > VAL_FROM + 10] > 1e-4) > 0.9


@pytest.mark.parametrize("history", ["train", "all"])
def test_a_link_sees_the_earlier_links_with_their_ages(history):
    keys = {"task": TASK | {"history": history}, "model": {"edge_age": True}, "resources": LOCAL}
    visible = EVENTS if history == "all" else EVENTS[EVENTS.split == "train"]
    with raygnn.loader(graph=graph_of(EVENTS), training={"batch_size": 1, "num_neighbors": [-1]}, **keys) as loader:
        for batch in loader.batches("test"):
            source, target = batch.n_id[batch.edge_label_index[:, 0]].tolist()
            own = batch.edge_index[1] == batch.edge_label_index[0, 0]
            found = batch.n_id[batch.edge_index[0, own]].tolist(), batch.edge_attr[own].numpy()
            matches = []
            for time in EVENTS.time[(EVENTS.split == "test") & (EVENTS.source == source) & (EVENTS.target == target)]:
                earlier = visible[(visible.target == source) & (visible.time < time)].sort_values("time", kind="stable")
                is_alike = sorted(found[0]) == sorted(earlier.source)
                matches.append(is_alike and np.allclose(found[1], encoded(time - earlier.time)))
            assert any(matches)


def test_an_edge_type_without_times_still_loses_the_held_out_links(tmp_path):
    ends = {"source_type": "user", "target_type": "user"}
    table = EVENTS.drop_duplicates(["source", "target"])
    edge_types = {
        "sends": {"path": table, "time": "time", **ends},
        "knows": {"path": table[["source", "target"]], **ends},
    }
    graph = {"node_types": {"user": {}}, "edge_types": edge_types, "split": {"column": "split"}}
    store = make_store(tmp_path, task=TASK | {"target": "sends"}, **graph)
    sends, knows = (sum(each.counts) for each in store.manifest.edge_types)
    assert sends == len(table)
    assert knows <= sum(table.split == "train")


@pytest.mark.parametrize("learns", [True, False])
def test_a_pairs_history_describes_the_sources_latest_edges(tmp_path, learns):
    table = EVENTS.assign(time=EVENTS.time + np.linspace(0, 0.5, len(EVENTS)))  # Which are the latest is now clear.
    store, latest = store_of(tmp_path, table, reverse=True), 4
    negatives = {"uniform": 2, "shared": 5, "group": 8, "in_shard": True}
    schedule = setup_for(store, task=TASK | {"pair_history": latest, "negatives": negatives}).schedule
    seeds = store.sampler(schedule, [0]).shard(Step("train", 0, 0) if learns else Step("test", 0), 0).seeds
    user, history = np.argsort(store.global_id(0)), seeds.history
    shared = [seeds.shared[seeds.group], np.tile(seeds.target, (len(seeds.rows), 1))] if learns else []
    x = np.vstack([history.x, np.zeros(4 * AGE_WIDTH)])[history.place]
    assert 0.1 < x.any(axis=2).mean() < 0.9
    for link, targets in list(enumerate(np.column_stack([seeds.target, seeds.negative, *shared])))[::7]:
        earlier = table[table.time < seeds.time[link]].sort_values("time")
        for at, (own, other) in enumerate([("target", "source"), ("source", "target")]):
            edges = earlier[earlier[own] == user[seeds.node[link]]].tail(latest)
            ages = schedule.ages(edges.time.to_numpy(), seeds.time[[link]])
            for target, found in zip(user[targets], x[link].reshape(-1, 2, 2, AGE_WIDTH)[:, at], strict=True):
                mine = np.vstack([np.zeros(AGE_WIDTH), ages[edges[other].to_numpy() == target]])
                np.testing.assert_allclose(found, [np.log1p(mine.sum(axis=0)), mine[-1]], rtol=1e-5)


def test_ages_of_large_integers_are_exact():
    times = np.array([-8 * 10**18, 8 * 10**18, 8 * 10**18 + 3])
    assert elapsed(encode(times[:2]), encode(times[1:]), "int64").tolist() == [16e18, 3]
    assert elapsed(encode(times[1:2]), encode(times[2:]), "date_ns") == pytest.approx(3e-9)
    assert elapsed(np.array([-np.inf]), encode(times[:1]), "int64") == np.inf


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return raygnn.train(
        graph=graph_of(EVENTS, reverse=True) | {"partitions": 2},
        task=TASK | {"pair_history": 8, "negatives": 8, "loss": "softmax"},
        model={"hidden": 8, "embeddings": 0, "edge_age": True},
        training={"epochs": 3, "batch_size": 64, "num_neighbors": [4], "sampling": "recent", "lr": 0.02},
        resources=LOCAL | {"trainers": 2},
        output=tmp_path_factory.mktemp("temporal") / "run",
    )


def scores_of(run, folder, pairs, **keys):
    return raygnn.predict(run, pairs=pairs, output=folder, overwrite=True, **keys).to_pandas()


def test_ranks_count_the_scores_of_all_pairs_but_those_of_the_same_moment(tmp_path):
    """Without layers, a node's output does not depend on the time. So all candidates have their pairs' scores."""
    run = raygnn.train(
        graph=graph_of(EVENTS, reverse=True) | {"partitions": 2},
        task=TASK | {"pair_history": 8, "negatives": 8, "loss": "softmax"},
        model={"layers": 0, "embeddings": 4},
        training={"epochs": 3, "batch_size": 64, "lr": 0.02},
        resources=LOCAL | {"trainers": 2},
        output=tmp_path / "run",
    )
    test = EVENTS[EVENTS.split == "test"]
    pairs = [(link.source, other, link.time) for link in test.itertuples() for other in range(USERS)]
    ranks, scores = [], scores_of(run, tmp_path / "all", pairs).score.to_numpy().reshape(-1, USERS)
    for link, row in zip(test.itertuples(), scores, strict=True):
        same_moment = test.target[(test.source == link.source) & (test.time == link.time)]
        others = np.delete(row, [link.source, *same_moment])
        ranks.append(1 + np.sum(others > row[link.target]) + np.sum(others == row[link.target]) / 2)
    assert run.metrics["test"]["mrr"] == pytest.approx(np.mean(1 / np.array(ranks)))

    top = raygnn.predict(run, top_k=3, output=tmp_path / "top").to_pandas()
    assert top.score.tolist() == pytest.approx(
        scores_of(run, tmp_path / "own", top[["source", "target"]]).score.tolist()
    )
    every = scores_of(run, tmp_path / "every", [(a, b) for a in range(USERS) for b in range(USERS) if a != b])
    new = every.merge(EVENTS[["source", "target"]].drop_duplicates(), how="left", indicator=True)
    best = new[new._merge == "left_only"].sort_values(["source", "score"], ascending=[True, False])
    assert top.target.tolist() == best.groupby("source").head(3).target.tolist()
    again = raygnn.predict(run, top_k=3, task={"predict": ["train", "val", "test"]}, output=tmp_path / "again")
    best = every.sort_values(["source", "score"], ascending=[True, False])
    assert again.to_pandas().target.tolist() == best.groupby("source").head(3).target.tolist() != top.target.tolist()


def test_shared_negatives_are_sampled_just_before_their_links(tmp_path):
    store, task = store_of(tmp_path, EVENTS), TASK | {"negatives": {"shared": 3, "group": 8}}
    schedule = setup_for(store, task=task, training={"batch_size": 50, "shards": 2}).schedule
    sampler, times, rows = store.sampler(schedule), store.seeds("train", "time"), []
    for seeds in (sampler.shard(step, shard).seeds for step in schedule.steps("train", 0) for shard in range(2)):
        for own, first in zip(seeds.time, seeds.group_time[seeds.group], strict=True):
            assert first <= own and np.sum((first < times) & (times < own)) < 8
        rows += seeds.rows.tolist()
    assert sorted(rows) == list(range(len(times)))


def test_candidates_see_the_held_out_links_before_their_batch(tmp_path):
    batch_size = 32
    table = EVENTS.assign(time=EVENTS.time + np.linspace(0, 0.5, len(EVENTS)))
    run = raygnn.train(
        graph=graph_of(table),
        task=TASK | {"predict": "embeddings"},
        model={"hidden": 8, "embeddings": 4},
        training={"epochs": 1, "batch_size": batch_size, "num_neighbors": [2], "sampling": "recent"},
        resources=LOCAL | {"trainers": 2},
        output=tmp_path / "run",
    )
    learned = pd.read_parquet(run.path / "model/embeddings/node").sort_values("id").embedding

    def outputs(time):
        latest = table[table.time < time].sort_values("time").groupby("target").tail(2)
        return run.model(torch.tensor(np.stack(learned)), torch.tensor(latest[["source", "target"]].to_numpy().T))

    test, ranks = table[table.split == "test"].sort_values("time"), []
    for at, link in enumerate(test.itertuples()):
        scores = outputs(test.time.iloc[at - at % batch_size]) @ outputs(link.time)[link.source]
        ranks.append(1 + np.delete((scores > scores[link.target]).numpy(), link.source).sum())
    assert run.metrics["test"]["mrr"] == pytest.approx(np.mean(1 / np.array(ranks)))


def test_ages_are_encoded_as_in_training_on_a_graph_of_another_span(run, tmp_path):
    pairs = EVENTS[EVENTS.split == "test"][["source", "target", "time"]]
    written = run.predictions.to_pandas().query("split == 'test'").score.tolist()
    far = pd.DataFrame({"source": USERS, "target": USERS + 1, "time": [-(10**6), 10**6]})
    graph = {"edges": {"path": pd.concat([EVENTS[list(far)], far]), "time": "time", "reverse": True}}
    assert scores_of(run, tmp_path, pairs, graph=graph).score.tolist() == pytest.approx(written, rel=1e-5)


def test_a_warm_start_keeps_the_encoding_of_ages(run, tmp_path):
    keys = {key: getattr(load_spec(run.path / "spec.yaml"), key) for key in ("task", "model", "resources")}
    graph = graph_of(EVENTS.assign(time=EVENTS.time * 50), reverse=True)
    training = {"epochs": 1, "num_neighbors": [4], "init_from": run.path}
    later = raygnn.train(graph=graph, training=training, output=tmp_path / "later", **keys)
    first, second = (pd.read_json(each.path / "model/model.json", typ="series").graph for each in (run, later))
    assert first["targets"]["age_range"] == second["targets"]["age_range"] == [0.99, 99]


def test_the_saved_decoder_has_the_history_term(run):
    assert run.decoder.history(torch.ones(1, 4 * AGE_WIDTH)).shape == (1, 1)


@pytest.mark.parametrize(
    ("graph", "keys", "message"),
    [
        ({"edges": {"path": EVENTS[["source", "target"]]}}, {"task": TASK}, "task.history: .* have no times"),
        (
            {
                "edges": {"path": EVENTS.drop(columns="split"), "time": "time"},
                "split": {"val": 0.1, "test": 0.1, "by": "random"},
            },
            {"task": TASK},
            "task.history: with all, training would see held-out links",
        ),
        ({"edges": {"path": EVENTS[["source", "target"]]}}, {"model": {"edge_age": True}}, "edge_age: .* need times"),
        (graph_of(EVENTS), {"model": {"name": "gcn", "edge_age": True}}, "edge_age: gcn does not use"),
        (graph_of(EVENTS), {"model": {"layers": 0, "edge_age": True}}, "edge_age: is for message passing"),
        (graph_of(EVENTS), {"task": TASK | {"pair_history": 5, "rank": "both"}}, "sources cannot be ranked"),
        (graph_of(EVENTS), {"task": TASK | {"pair_history": 5, "decoder": "transe"}}, "Choose another decoder"),
    ],
)
def test_refusals(tmp_path, graph, keys, message):
    with pytest.raises(InputError, match=message):
        raygnn.train(graph=graph, resources=LOCAL, output=tmp_path / "run", **{"task": "link_prediction"} | keys)


@pytest.mark.parametrize("task", [{"pair_history": 5}, {"negatives": {"shared": 8}}, {"rank": "both"}])
def test_a_loader_refuses_what_its_batches_cannot_hold(task):
    with pytest.raises(InputError, match=rf"task\.{next(iter(task))}.*: a loader's batches"):
        raygnn.loader(graph=graph_of(EVENTS), task=TASK | task, resources=LOCAL)


def test_a_store_serves_only_the_history_that_it_was_written_for(tmp_path):
    store = store_of(tmp_path, EVENTS)
    with pytest.raises(InputError, match=r"task\.history: .* was written for all, not train"):
        raygnn.train(graph={"store": store.path}, task="link_prediction", resources=LOCAL, output=tmp_path / "run")
    assert raygnn.sample(store.path, seeds=3).num_edges
