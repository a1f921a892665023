"""A small shop's database, saved in each of the forms that `graph.database` reads."""

import sqlite3
from contextlib import closing

import duckdb
import numpy as np
import pandas as pd

import raygnn
from tests.support.graphs import make_store

LOCAL = {"executor": "local", "device": "cpu"}
FORMS = "csv", "parquet", "sqlite", "duckdb"
CHURN = {
    "target": "customers",
    "labels": {
        "id": "customer_id",
        "time": "moment",
        "label": "buys",
        "horizon": "30 days",
        "query": """
            SELECT c.id AS customer_id, moment, count(o.order_id) > 0 AS buys
            FROM customers AS c CROSS JOIN range(DATE '2024-02-01', DATE '2024-12-01', INTERVAL 20 DAY) AS m(moment)
            LEFT JOIN orders AS o ON o.customer_id = c.id AND date > moment AND date <= moment + INTERVAL 30 DAY
            GROUP BY ALL""",
    },
}
"""A forecast of whether a customer orders within 30 days."""
BY_TIME = {"val_from": "2024-08-01", "test_from": "2024-10-01"}


def shop_frames(customers=120, orders=700, seed=0):
    """Whether a customer is `keen` shows only in how often, and for how much, they order."""
    random = np.random.default_rng(seed)
    keen = random.random(customers) < 0.4
    buyer = random.choice(customers, orders, p=(0.2 + keen) / (0.2 + keen).sum())
    ids, lines = 1001 + np.arange(customers), random.integers(orders, size=2 * orders)
    return {
        "customers": pd.DataFrame(
            {
                "id": ids,
                "age": np.where(random.random(customers) < 0.1, np.nan, random.integers(18, 80, customers)),
                "city": random.choice(["Oslo", "São Paulo", "Zürich"], customers),
                "homepage": [f"https://example.org/~{each}" for each in ids],
                "keen": keen.astype(int),
            }
        ),
        "products": pd.DataFrame({"sku": [f"p-{at:02}" for at in range(12)], "price": np.arange(12) * 2.5 + 1}),
        "orders": pd.DataFrame(
            {
                "order_id": 1 + np.arange(orders),
                "customer_id": ids[buyer],
                "date": (pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(365, size=orders), "D")).date,
                "total": np.round(random.normal(30 + 20 * keen[buyer], 10), 2),
            }
        ),
        "order_lines": pd.DataFrame(
            {"order_id": 1 + lines, "item": [f"p-{at:02}" for at in random.integers(12, size=len(lines))]}
        ),
    }


def save_database(folder, frames=None, form="csv"):
    frames = shop_frames() if frames is None else frames
    folder.mkdir(parents=True, exist_ok=True)
    if form == "sqlite":
        with closing(sqlite3.connect(path := folder / "shop.sqlite")) as db:
            for name, frame in frames.items():
                frame.to_sql(name, db, index=False)
        return path
    if form == "duckdb":
        with duckdb.connect(path := folder / "shop.duckdb") as db:
            for name, frame in frames.items():
                db.from_df(frame).create(name)
        return path
    (path := folder / "shop").mkdir(exist_ok=True)
    for name, frame in frames.items():
        getattr(frame, f"to_{form}")(path / f"{name}.{form}", index=False)
    return path


def static_graph(path, tables=None, **database):
    """Return the `graph` section that predicts `keen` from all rows."""
    tables = dict(tables or {})
    tables["customers"] = {"label": "keen"} | tables.get("customers", {})
    return {"database": {"path": str(path), "tables": tables, **database}, "static": True}


def timed_graph(path, tables=None, **database):
    """Return the `graph` section for `CHURN`."""
    tables = {"order_lines": {"time": "orders"}} | (tables or {})
    return {
        "database": {"path": str(path), "tables": tables, "exclude": "customers.keen", **database},
        "split": BY_TIME,
    }


def static_store(folder, frames=None, form="csv", tables=None, **database):
    return make_store(folder, **static_graph(save_database(folder, frames, form), tables, **database))


def timed_store(folder, frames=None, form="csv", tables=None, task=CHURN, **database):
    return make_store(folder, task=task, **timed_graph(save_database(folder, frames, form), tables, **database))


def settled(store):
    """Return a store's tables with their keys, times and features."""
    return store.manifest.conventions["database"]


def train_small(output, graph, epochs=2, **keys):
    settings = {"model": {"hidden": 16}, "training": {"epochs": epochs, "batch_size": 256, "lr": 0.01}}
    return raygnn.train({"graph": graph, "resources": LOCAL} | settings, output=output, **keys)
