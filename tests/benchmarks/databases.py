"""`graph.database`: RelBench's driver-dnf task, and how the build grows with the rows. No Ray.

Usage: python -m tests.benchmarks.databases [formula1] [scaling]
"""

import json
import shutil
import sqlite3
import sys
from contextlib import closing
from statistics import mean

import duckdb
import numpy as np
import pandas as pd

from tests.benchmarks.example_jobs import run_parts
from tests.benchmarks.partitioning import measure
from tests.support.databases import CHURN
from tests.support.examples import check_formula1_future, example_run

GOALS = {True: 0.73, False: 0.819}
SIZES = 1_000_000, 10_000_000


def formula1(goals, folder):
    for freeze, goal in GOALS.items():
        keys = {"graph.database.freeze": freeze}
        runs = [example_run("formula1", folder / f"{freeze}-{seed}", seed=seed, overrides=keys) for seed in range(3)]
        scores, sizes = [run.metrics["test"]["roc_auc"] for run in runs], runs[0].predictions.to_pandas()["split"]
        text = f"{'frozen' if freeze else 'not frozen'}: test ROC AUC {mean(scores):.4f} {np.round(scores, 4)}"
        goals.check(
            mean(scores) > goal, f"{text}, goal {goal}. Val {mean(r.metrics['val']['roc_auc'] for r in runs):.4f}"
        )
        goals.check(sizes.value_counts().tolist() == [11_411, 702, 566], f"rows: {sizes.value_counts().to_dict()}")
    moved = check_formula1_future(runs[0], folder)
    goals.check(moved > 0, f"changing later rows moved no earlier score, and later ones by up to {moved:.2f}")


def _shop(rows, folder, form):
    """Save a database of so many rows: 5% customers, 30% orders and 65% their lines, and 1,000 products."""
    customers, orders, lines = rows // 20, rows * 3 // 10, rows * 13 // 20
    day = "DATE '2024-01-01' + (hash(i, 1) % 365)::INT"
    tables = {
        "customers": ("i AS id, 18 + hash(i) % 60 AS age, 'city' || hash(i, 1) % 50 AS city", customers),
        "products": ("'p-' || i AS sku, i / 7 AS price", 1000),
        "orders": (f"i AS order_id, hash(i) % {customers} AS customer_id, {day} AS date, i % 999 / 4 AS total", orders),
        "order_lines": (f"hash(i) % {orders} AS order_id, 'p-' || hash(i, 1) % 1000 AS item", lines),
    }
    folder.mkdir()
    for name, (columns, count) in tables.items():
        duckdb.sql(f"SELECT {columns} FROM range({count}) AS rows(i)").write_csv(str(folder / f"{name}.csv"))
    if form == "csv":
        return folder
    with closing(sqlite3.connect(folder / "shop.sqlite")) as db:
        for name in tables:
            for frame in pd.read_csv(folder / f"{name}.csv", chunksize=10**6):
                frame.to_sql(name, db, index=False, if_exists="append")
    return folder / "shop.sqlite"


def _partition(path):
    labels = CHURN["labels"] | {"query": CHURN["labels"]["query"].replace("INTERVAL 20 DAY", "INTERVAL 90 DAY")}
    graph = {"database": {"path": str(path), "tables": {"order_lines": {"time": "orders"}}}}
    graph["split"] = {"val_from": "2024-07-01", "test_from": "2024-10-01"}

    def command_in(folder):
        (folder / "job.yaml").write_text(json.dumps({"graph": graph, "task": CHURN | {"labels": labels}}))
        return [sys.executable, "-m", "raygnn", "partition", folder / "job.yaml", "--output", folder / "store"]

    return command_in


def scaling(goals, folder):
    measure(_partition(_shop(100_000, folder / "warm-up", "csv")))
    for form in ("csv", "sqlite"):
        figures = []
        for rows in SIZES:
            figures.append(measure(_partition(_shop(rows, folder / "shop", form))))
            shutil.rmtree(folder / "shop")
        for unit, (small, large) in zip(("s", "MB"), zip(*figures, strict=True), strict=True):
            text = f"{form}: {small:.1f} {unit} for 1M rows, {large:.1f} {unit} for 10M: {large / small:.1f} times"
            goals.check(large <= 12 * small, text)


if __name__ == "__main__":
    run_parts({"formula1": formula1, "scaling": scaling})
