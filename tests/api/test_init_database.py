"""`raygnn init --database` writes a job that runs."""

import numpy as np
import pandas as pd
import pytest
import yaml

import raygnn
from raygnn import InputError
from raygnn.api.starter import write_starter
from tests.support.databases import LOCAL, save_database, shop_frames


def init(folder, database, label):
    said = write_starter(folder / "job.yaml", None, None, label, str(database))
    return yaml.safe_load((folder / "job.yaml").read_text()), " ".join(said)


def run(folder, **training):
    return raygnn.train(folder / "job.yaml", output=folder / "run", resources=LOCAL, training=training)


def test_a_label_of_entities_is_learned_from_all_rows(tmp_path, monkeypatch):
    frames = shop_frames(300, 2000)
    customers = frames["customers"]
    frames["customers"] = customers.assign(created_at="2023-06-01", tier=customers["keen"].map({0: "low", 1: "top"}))
    frames["audit"] = customers[["age"]]
    monkeypatch.chdir(save_database(tmp_path, frames, "sqlite").parent)
    job, said = init(tmp_path / "jobs", "shop.sqlite", "customers.keen")
    assert job["graph"]["database"]["tables"]["customers"] == {
        "label": "keen",
        "id": "id",
        "foreign_keys": {},
        "time": False,
        "features": ["age", {"column": "city", "encoding": "category"}, "created_at"],
    }
    for told in ("orders.customer_id to customers", "label away: customers.tier", "customers.homepage", "tables audit"):
        assert told in said
    assert run(tmp_path / "jobs", batch_size=64).metrics["test"]["accuracy"] > 0.85


def test_a_label_of_events_is_predicted_as_of_their_times(tmp_path):
    frames = shop_frames()
    frames["orders"]["total_with_tax"] = frames["orders"]["total"] * 1.25
    job, said = init(tmp_path, save_database(tmp_path, frames, "duckdb"), "Orders.Total")
    tables = job["graph"]["database"]["tables"]
    assert (job["task"], tables["orders"]["features"]) == ("node_regression", [])
    assert [each["time"] for each in tables.values()] == [False, "orders", "date", False]
    assert "order_lines from orders" in said
    table = run(tmp_path, epochs=1).predictions.to_pandas()
    assert table["time"][table["split"] == "train"].max() < table["time"][table["split"] == "test"].min()


@pytest.mark.parametrize("column", ["created_at", "opened_at"])
def test_later_rows_keep_their_own_times(tmp_path, column):
    frames = shop_frames(customers=30)
    orders = frames["orders"].assign(returned=np.arange(700) % 3 == 0)
    later = pd.to_datetime(orders["date"]) + pd.Timedelta(days=9)
    times = later if column == "created_at" else later.astype("datetime64[s]").astype("int64")
    frames["tickets"] = pd.DataFrame({"order_id": orders["order_id"], column: times.mask(orders.index == 5)})
    frames["orders"] = orders.drop(columns="date").assign(delivered=later, placed=orders["date"])
    job, said = init(tmp_path, save_database(tmp_path, frames), "orders.returned")
    assert [job["graph"]["database"]["tables"][name]["time"] for name in ("orders", "tickets")] == ["placed", column]
    for told in ("later than those: orders.delivered", "does not see its later rows in tickets", "no time for 1 row"):
        assert told in said


def test_odd_names_and_columns(tmp_path):
    frames = shop_frames()
    tags = np.random.default_rng(0).choice(["a", "b", "a|b"], 120)
    frames["customers"] = frames["customers"].assign(split="50/50", tags=tags, none=[[] for _ in tags])
    frames = {f"dbo.{name}": frame for name, frame in frames.items() if name != "products"}
    frames["dbo.orders"] = frames["dbo.orders"].assign(label=np.arange(700) % 2)
    job, _ = init(tmp_path, save_database(tmp_path, frames, "parquet"), "dbo.customers.tags")
    assert job["graph"]["database"]["tables"]["dbo.customers"]["label_separator"] == "|"
    assert "dbo.order_lines from dbo.orders" in init(tmp_path / "timed", tmp_path / "shop", "dbo.orders.label")[1]
    assert run(tmp_path, epochs=1).result["status"] == "succeeded"


def test_doubtful_keys_are_reported_and_not_used(tmp_path):
    frames = shop_frames()
    frames["orders"] = frames["orders"].assign(product_id=np.arange(700))
    frames["order_lines"]["id"] = np.arange(1400) // 2
    _, said = init(tmp_path, save_database(tmp_path, frames), "customers.keen")
    assert "order_lines has no key" in said
    assert "orders.product_id matches few rows of products" in said
    assert run(tmp_path, epochs=1).result["status"] == "succeeded"


@pytest.mark.parametrize(
    ("label", "message"),
    [
        (None, "--label is missing"),
        ("keen", "--label: write 'keen' as TABLE.COLUMN"),
        ("customer.keen", "--label: .* has no such table. Did you mean 'customers'"),
        ("customers.kene", "--label: .* has no column 'kene'. Did you mean 'keen'"),
    ],
)
def test_mistakes(tmp_path, label, message):
    with pytest.raises(InputError, match=message):
        init(tmp_path, save_database(tmp_path), label)
    assert not (tmp_path / "job.yaml").exists()
