"""The keys and features that a job leaves unset, and the mistakes in them."""

import numpy as np
import pandas as pd
import pytest

from raygnn import InputError
from raygnn.sources.database.tables import stem
from tests.support.databases import CHURN, settled, shop_frames, static_store, timed_store
from tests.support.tables import notes


def changed(table, **columns):
    frames = shop_frames()
    return frames | {table: frames[table].assign(**columns)}


def feature_names(store, table):
    return [each["column"] if isinstance(each, dict) else each for each in settled(store)[table]["features"]]


@pytest.mark.parametrize(
    "names",
    [
        ("OrderItems", "order_item", "order items"),
        ("categories", "Category"),
        ("movies", "movie"),
        ("addresses", "address"),
        ("statuses", "status"),
        ("houses", "house"),
        ("boxes", "box"),
        ("people", "person"),
    ],
)
def test_a_name_matches_its_plural(names):
    assert len(set(map(stem, names))) == 1


def test_foreign_keys_by_names_and_by_values(tmp_path):
    frames, random = shop_frames(), np.random.default_rng(0)
    ids = frames["customers"]["id"]
    frames["customers"]["referrer_id"] = ids.shift(7)
    frames["orders"] = frames["orders"].assign(
        BillingCustomerID=random.choice(ids, 700), payer_id=random.choice(ids, 700), till_id=random.integers(1, 4, 700)
    )
    store = static_store(tmp_path, frames)
    assert {name: each["foreign_keys"] for name, each in settled(store).items()} == {
        "customers": {"referrer_id": "customers"},
        "order_lines": {"order_id": "orders", "item": "products"},
        "orders": dict.fromkeys(("customer_id", "BillingCustomerID", "payer_id"), "customers"),
        "products": {},
    }
    assert {"column": "till_id", "encoding": "category"} in settled(store)["orders"]["features"]


def test_the_job_overrules_what_would_be_inferred(tmp_path):
    tables = {"ORDERS": {"features": ["total.."]}, "order_lines": {"foreign_keys": {"order_id": "orders"}}}
    store = static_store(tmp_path, tables=tables, exclude="customers.age")
    assert [feature_names(store, name) for name in settled(store)] == [["city"], ["item"], ["total"]]
    assert "no foreign key joins them to the rest: the tables products" in notes(store)


def test_a_few_dangling_keys_give_no_edge(tmp_path):
    frames = changed("orders", customer_id=lambda t: t["customer_id"].mask(t.index == 4, 7).mask(t.index == 9))
    store = static_store(tmp_path, frames)
    assert len(store.edges(2)) == 698
    assert "orders.customer_id gives no edge in 1 row. Row 5 of" in notes(store)


def test_each_column_gets_its_encoding_or_is_left_out(tmp_path):
    random, words = np.random.default_rng(0), ["late", "box", "great", "torn", "fast", "gift", "thanks", "again"]
    frames = changed(
        "orders",
        comment=[" ".join(random.choice(words, 6)) for _ in range(700)],
        token=[f"t{at}x" for at in range(700)],
        session_id=random.permutation(700) + 10**6,
        zip=random.choice(["02139", "10001"], 700),
        nothing=None,
    )
    assert settled(store := static_store(tmp_path, frames))["orders"]["features"] == [
        "date",
        "total",
        {"column": "comment", "encoding": "words"},
        {"column": "zip", "encoding": "category"},
    ]
    for told in ("hardly repeat: orders.token", "being ids: orders.session_id", "being empty: orders.nothing"):
        assert told in notes(store)


def test_what_gives_the_label_away_is_left_out(tmp_path):
    frames = shop_frames()
    customers, keen = frames["customers"], frames["customers"]["keen"]
    frames |= {
        "customers": customers.assign(
            segment=keen.map({0: "idle", 1: "busy"}),
            bonus=customers["age"].fillna(1).where(keen == 1),
            tier_id=keen + 1,
        ),
        "tiers": pd.DataFrame({"id": [1, 2], "rate": [0.1, 0.2]}),
        "awards": pd.DataFrame({"customer_id": customers["id"][keen == 1], "stars": 3}),
        "profiles": pd.DataFrame(
            {"customer_id": customers["id"], "score": keen * 5 + customers.index / 99, "shoe": 40}
        ),
    }
    store = static_store(tmp_path, frames)
    assert list(settled(store)) == ["customers", "order_lines", "orders", "products", "profiles"]
    assert (feature_names(store, "customers"), feature_names(store, "profiles")) == (["age", "city"], ["shoe"])
    assert "giving the label away: the foreign keys awards.customer_id, customers.tier_id" in notes(store)


def test_a_stored_table_of_labels_does_not_leak_them(tmp_path):
    frames, random = shop_frames(), np.random.default_rng(0)
    days = pd.date_range("2024-02-01", periods=10, freq="MS").date
    labels = pd.DataFrame({"customer_id": frames["customers"]["id"].repeat(10), "date": np.tile(days, 120)})
    frames["outcomes"] = labels.assign(left=random.integers(2, size=1200))
    task = CHURN | {"labels": {"id": "customer_id", "label": "left"}}
    by_query = timed_store(tmp_path, frames, task=task | {"labels": task["labels"] | {"query": "FROM outcomes"}})
    assert feature_names(by_query, "outcomes") == []
    path = str(tmp_path / "shop/outcomes.csv")
    assert "outcomes" not in settled(
        timed_store(tmp_path, frames, task=task | {"labels": task["labels"] | {"path": path}})
    )


@pytest.mark.parametrize(
    ("frames", "keys", "message"),
    [
        (
            changed("orders", order_id=lambda t: t["order_id"].mask(t.index == 8, 3)),
            {},
            r"tables.orders.id: in .*orders.csv, 'order_id' is not unique: rows 3 and 9 have '3'",
        ),
        (changed("customers", id=lambda t: t["id"].mask(t.index == 1)), {}, "'id' is empty in 1 row, such as row 2"),
        (
            changed("orders", customer_id=lambda t: t["customer_id"] + 100),
            {},
            r"orders.foreign_keys: 'customer_id' matches a row of customers in only \d+ of 700 rows",
        ),
        (None, {"tables": {"order": {}}}, "tables.order: .* has no such table. Did you mean 'orders'"),
        (None, {"tables": {"orders": {"features": "totl"}}}, "orders.features: .* Did you mean 'total'"),
        (None, {"tables": {"orders": {"foreign_keys": {"customer_id": "clients"}}}}, "no table 'clients' is in use"),
        (None, {"tables": {"orders": {"foreign_keys": {"total": "customers.age"}}}}, "'age' is not unique"),
        (None, {"tables": {"customers": {"features": ["age.."]}}}, "the label 'keen' cannot also be"),
        (None, {"tables": {"customers": {"label": "kene"}}}, "customers.label: .* Did you mean 'keen'"),
        (None, {"exclude": "orders.totl"}, "exclude: there is no table or TABLE.COLUMN 'orders.totl'. Did you"),
        (None, {"exclude": "orders"}, "no foreign key joins customers to a table"),
        (None, {"freeze": True}, "database.freeze: needs the time at which testing starts"),
    ],
)
def test_mistakes(tmp_path, frames, keys, message):
    with pytest.raises(InputError, match=message):
        static_store(tmp_path, frames, **keys)
