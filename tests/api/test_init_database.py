"""`raygnn init --database` writes a job that runs."""

import numpy as np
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
