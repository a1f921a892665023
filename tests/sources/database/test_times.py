"""Times in a database: inherited ones, freezing, the labels' horizon, and that no seed sees the future."""

import shutil
from datetime import date
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import raygnn
from raygnn import InputError
from tests.support.databases import (
    BY_TIME,
    CHURN,
    save_database,
    settled,
    shop_frames,
    static_graph,
    timed_graph,
    timed_store,
    train_small,
)
from tests.support.graphs import StoreContents, make_store
from tests.support.tables import notes


def with_other_future(day):
    """Return the shop with the orders after `day` changed, some of them gone, and new ones among the earlier rows."""
    frames = shop_frames()
    orders, lines = frames["orders"], frames["order_lines"]
    is_later = orders["date"] > day
    orders["total"] = orders["total"].mask(is_later, 5000 - orders["total"])
    gone = orders["order_id"][is_later][::3]
    more = orders[is_later][:20].assign(order_id=9000 + np.arange(20), customer_id=1001)
    lines["item"] = lines["item"].mask(lines["order_id"].isin(orders["order_id"][is_later]), "p-03")
    orders = pd.concat([more, orders[~orders["order_id"].isin(gone)]])
    return frames | {"orders": orders, "order_lines": lines[~lines["order_id"].isin(gone)]}


def scores(predictions):
    return predictions.to_pandas().set_index(["time", "id"])["score"].sort_index()


def labels_at(store, split):
    return pd.to_datetime(np.load(store.path / f"targets/{split}/time.npy"), unit="s")


def test_later_rows_change_no_earlier_score(tmp_path):
    graph, task = timed_graph(save_database(tmp_path / "a")), CHURN | {"positive": True}
    run = train_small(tmp_path / "run", graph, task=task, model={"edge_age": True}, training={"num_neighbors": [3, 2]})
    other = {
        "graph": {"database": str(save_database(tmp_path / "b", with_other_future(date(2024, 6, 1))))},
        "task": task,
    }
    before, after = scores(run.predictions), scores(raygnn.predict(run, graph=other, output=tmp_path / "scores"))
    np.testing.assert_allclose(after[:"2024-06-01"], before[:"2024-06-01"], atol=1e-6)
    assert (after - before).abs().max() > 0.01
    assert "The database is not frozen" in (run.path / "events.jsonl").read_text()


@pytest.mark.parametrize("freeze", [False, True])
def test_rows_of_the_test_period_change_nothing_of_training(tmp_path, freeze):
    runs = []
    for name, frames in (("a", None), ("b", with_other_future(date(2024, 10, 1)))):
        graph = timed_graph(save_database(tmp_path / name, frames), freeze=freeze)
        runs.append(train_small(tmp_path / f"run-{name}", graph, task=CHURN | {"positive": True}, model={"dropout": 0}))
    assert runs[0].metrics["val"] == pytest.approx(runs[1].metrics["val"], abs=1e-6)
    first, second = (scores(run.predictions)["2024-10-01":] for run in runs)
    assert ((first - second).abs().max() < 1e-6) == freeze
    assert ("The database is frozen at 2024-10-01" in (runs[0].path / "events.jsonl").read_text()) == freeze


@pytest.mark.parametrize("freeze", [False, True])
def test_the_baseline_repeats_only_labels_that_were_known(tmp_path, freeze):
    run = train_small(tmp_path / "run", timed_graph(save_database(tmp_path), freeze=freeze), epochs=1, task=CHURN)
    store = StoreContents(Path(run.result["graph"]["store"]))
    rows = pd.concat(
        pd.DataFrame({name: store.seeds(split, name) for name in ("node", "y")}).assign(
            time=labels_at(store, split), split=split
        )
        for split in ("train", "val", "test")
    ).sort_values("time")
    test = rows[rows["split"] == "test"]
    known = rows.assign(time=rows["time"] + pd.Timedelta(days=30))
    known = known[known["time"] <= ("2024-10-01" if freeze else "2100-01-01")]
    last = pd.merge_asof(test, known, on="time", by="node")
    assert run.baselines["repeat"]["test"]["accuracy"] == pytest.approx((last["y_x"] == last["y_y"]).mean())


def test_a_run_predicts_after_its_store_is_gone(tmp_path):
    graph = timed_graph(save_database(tmp_path, form="sqlite"), freeze=True) | {"cache_dir": str(tmp_path / "cache")}
    run = train_small(tmp_path / "run", graph, epochs=1, task=CHURN | {"positive": True})
    shutil.rmtree(tmp_path / "cache")
    again = raygnn.predict(run.path, output=tmp_path / "scores")
    pd.testing.assert_series_equal(scores(again), scores(run.predictions))


def test_a_row_has_the_time_of_the_one_that_it_refers_to(tmp_path):
    frames = shop_frames()
    frames["order_lines"]["id"] = np.arange(1400)
    frames["returns"] = pd.DataFrame({"order_line_id": [5, 9]})
    store = timed_store(
        tmp_path, frames, tables={"order_lines": {"time": "order_id.date"}, "returns": {"time": "order_lines"}}
    )
    days = frames["orders"].set_index("order_id")["date"][frames["order_lines"]["order_id"][[5, 9]]]
    at = [each.name for each in store.manifest.edge_types].index("returns_order_line_id")
    assert pd.to_datetime(np.load(store.path / f"parts/0/edges/{at}/time.npy"), unit="s").date.tolist() == days.tolist()


def test_rows_without_a_time_are_left_out(tmp_path):
    frames = shop_frames()
    lines, orders = frames["order_lines"], frames["orders"]
    gaps = frames | {"orders": orders.assign(date=orders["date"].mask(orders["order_id"] < 4))}
    clean = frames | {"orders": orders[3:], "order_lines": lines[lines["order_id"] >= 4]}
    store, expected = timed_store(tmp_path / "gaps", gaps), timed_store(tmp_path / "clean", clean)
    assert (store.manifest.nodes, store.manifest.edges) == (expected.manifest.nodes, expected.manifest.edges)
    assert "orders.time: 'date' gives no time for 3 rows" in notes(store)


@pytest.mark.parametrize("per_second", [1, 1000])
def test_unix_times_beside_dates_in_a_table_whose_key_gives_its_time(tmp_path, per_second):
    frames = shop_frames()
    frames["visits"] = pd.DataFrame({"customer_id": [1001], "timestamp": [1706745600 * per_second]})
    frames["parcels"] = pd.DataFrame({"order_id": np.arange(1, 701), "label": np.arange(700) % 2})
    tables = {"parcels": {"id": "order_id", "foreign_keys": {"order_id": "orders"}, "time": "order_id"}}
    store = timed_store(tmp_path, frames, tables=tables)
    at = [each.name for each in store.manifest.edge_types].index("visits_customer_id")
    assert np.load(store.path / f"parts/0/edges/{at}/time.npy").tolist() == [1706745600]
    assert settled(store)["parcels"]["features"] == ["label"]


def test_a_forecast_on_a_new_database_is_as_of_its_end(tmp_path):
    frames = shop_frames()
    frames["customers"]["created_at"] = "2023-12-01"
    frames["refunds"] = frames["orders"][["customer_id", "date", "total"]][:40]
    frames["refunds"] = frames["refunds"].assign(note=[f"The lid of box number {at} was broken" for at in range(40)])
    run = train_small(tmp_path / "run", timed_graph(save_database(tmp_path, frames)), task=CHURN, epochs=1)
    graph = {"database": str(save_database(tmp_path / "new", frames | {"refunds": frames["refunds"][:0]}))}
    latest, scorer = frames["orders"]["date"].max(), raygnn.Scorer(run, graph=graph)
    predicted = raygnn.predict(run, graph=graph, output=tmp_path / "scores").to_pandas().set_index("id")
    assert set(predicted["time"].dt.date) == {latest}
    for rows in (scorer.score([1001]), scorer.score([1001], time=latest)):
        assert rows[0]["score"] == pytest.approx(predicted["score"][1001], abs=1e-6)
    new = {"customers": [{"id": 7, "age": pd.NA, "city": "Oslo", "created_at": "2024-01-01"}]}
    new["orders"] = [{"order_id": 900, "customer_id": 7, "date": "2025-02-01", "total": 3}]
    new["order_lines"] = [{"order_id": 900, "item": pd.NA, "time": "2025-02-01"}]
    new["refunds"] = [{"customer_id": 7, "date": "2025-01-01", "total": 3, "note": "Late"}]
    assert scorer.subgraph([7], nodes=new)["refunds"].node_id == ["new 0"]
    assert [row["time"].date() for row in scorer.score([7, 1001], nodes=new)] == [date(2025, 2, 1)] * 2


def test_a_later_seed_of_a_frozen_database_sees_its_parents_and_is_seen_by_none(tmp_path):
    frames = shop_frames()
    frames["orders"]["large"] = np.random.default_rng(0).integers(2, size=700)
    graph = timed_graph(save_database(tmp_path, frames), {"orders": {"label": "large"}}, freeze=True)
    store = make_store(tmp_path, **graph)
    sizes = {each.name: sum(each.counts) for each in store.manifest.edge_types}
    early = (frames["orders"]["date"] <= date(2024, 10, 1)).sum()
    assert (sizes["rev_orders_customer_id"], sizes["orders_customer_id"]) == (700, early)
    assert store.manifest.targets.size("test") == (frames["orders"]["date"] >= date(2024, 10, 1)).sum()


def test_dates_that_may_be_later_than_a_seed_are_no_features(tmp_path):
    frames, days = shop_frames(), pd.Timedelta(days=3)
    placed = pd.to_datetime(frames["orders"]["date"])
    frames["orders"] = frames["orders"].assign(shipped=placed + days, quoted=placed - days)
    frames["customers"] = frames["customers"].assign(last_visit="2024-12-24", date_of_birth=placed[:120] - 5000 * days)
    tables = settled(timed_store(tmp_path, frames))
    assert tables["orders"]["features"] == ["total", "quoted"]
    assert tables["customers"]["features"][2:] == ["date_of_birth"]


@pytest.mark.parametrize("split", [BY_TIME, {"train": 0.6, "val": 0.2, "test": 0.2}])
def test_labels_that_cross_into_the_next_split_are_left_out(tmp_path, split):
    graph = timed_graph(save_database(tmp_path)) | {"split": split}
    store = make_store(tmp_path, task=CHURN, **graph)
    whole = make_store(tmp_path, task=CHURN | {"labels": CHURN["labels"] | {"horizon": None}}, **graph)
    for own, following in (("train", "val"), ("val", "test")):
        start, every = (
            pd.Timestamp(split.get(f"{following}_from", labels_at(whole, following).min())),
            labels_at(whole, own),
        )
        assert sorted(labels_at(store, own)) == sorted(every[every + pd.Timedelta(days=30) <= start])
        assert f"Left out of the {own} split" in notes(store)
    assert len(labels_at(store, "test")) == len(labels_at(whole, "test"))


def _with_horizon(horizon):
    return CHURN | {"labels": CHURN["labels"] | {"horizon": horizon}}


def _orders(**columns):
    return shop_frames() | {"orders": shop_frames()["orders"].assign(**columns)}


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"tables": {"order_lines": {}}}, "order_lines.time: its rows have no time.* as in time: orders"),
        ({"tables": {"order_lines": {"time": "products"}}}, "products has no time to give"),
        ({"tables": {"order_lines": {"time": "ordrs"}}}, "no foreign key to such a table. Did you mean 'orders'"),
        ({"tables": {"customers": {"time": "city"}}}, "'city' of .* has neither dates nor numbers"),
        ({"frames": _orders(timestamp="2024-01-01")}, "orders.time: 'date', 'timestamp' may each say when"),
        ({"frames": _orders(date=lambda t: t["date"].mask(t.index > 1))}, "gives no time for 698 rows .* as row 3"),
        ({"frames": _orders(date="01/02/2024")}, "may have the day or the month first"),
        ({"task": _with_horizon(30)}, "horizon: the labels' times are dates, so it needs a unit"),
        ({"task": _with_horizon("1 month")}, "horizon: expected a span such as 30 days"),
        ({"task": _with_horizon("20 weeks")}, "every label of the val split reaches into a later one"),
    ],
)
def test_mistakes(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        timed_store(tmp_path, **keys)


def test_labels_without_times_need_a_static_graph(tmp_path):
    with pytest.raises(InputError, match=r"orders has times, in 'date', and the labels have none.*graph.static: true"):
        make_store(tmp_path, **static_graph(save_database(tmp_path)) | {"static": False})
