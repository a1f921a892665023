"""A database gives the same graph in each of its forms, and the same as its tables do when they are spelled out."""

import shutil
import sqlite3
from contextlib import closing

import duckdb
import numpy as np
import pandas as pd
import pytest

from raygnn import InputError
from tests.support.databases import FORMS, save_database, settled, shop_frames, static_graph, static_store
from tests.support.graphs import make_store
from tests.support.tables import notes


def contents(store):
    manifest = store.manifest
    nodes = {each.name: (store.user_ids(at), store.x(at).tolist()) for at, each in enumerate(manifest.node_types)}
    edges = {name.triple: store.edges(at) for at, name in enumerate(manifest.edge_names)}
    return nodes, edges, [store.split(name) for name in ("train", "val", "test")]


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return static_store(tmp_path_factory.mktemp("shop"))


def test_it_equals_the_tables_spelled_out(reference, tmp_path):
    frames = shop_frames()
    lines = frames["order_lines"].assign(id=1 + np.arange(len(frames["order_lines"])), one=1)

    def edges(path, source, target, types):
        ends = {"source_type": types[0], "target_type": types[1]}
        return {"path": path, "source": source, "target": target, "reverse": True, **ends}

    plain = make_store(
        tmp_path,
        node_types={
            "customers": {"path": frames["customers"], "features": ["age", "city"], "missing": "mean", "label": "keen"},
            "order_lines": {"path": lines, "features": "one"},
            "orders": {"path": frames["orders"], "id": "order_id", "features": ["date", "total"]},
            "products": {"path": frames["products"], "id": "sku", "features": "price"},
        },
        edge_types={
            "order_lines_order_id": edges(lines, "id", "order_id", ["order_lines", "orders"]),
            "order_lines_item": edges(lines, "id", "item", ["order_lines", "products"]),
            "orders_customer_id": edges(frames["orders"], "order_id", "customer_id", ["orders", "customers"]),
        },
        ignore="date",
    )
    assert contents(reference) == contents(plain)
    assert "URLs or e-mail addresses: customers.homepage" in notes(reference)


@pytest.mark.parametrize("form", FORMS[1:])
def test_every_form_gives_the_same_graph_and_is_left_as_it_was(reference, tmp_path, form):
    path = save_database(tmp_path / "input", form=form)
    before = {file: file.read_bytes() for file in (tmp_path / "input").rglob("*") if file.is_file()}
    assert contents(make_store(tmp_path, **static_graph(path))) == contents(reference)
    assert before == {file: file.read_bytes() for file in (tmp_path / "input").rglob("*") if file.is_file()}


@pytest.mark.parametrize("form", ["csv", "sqlite"])
def test_it_may_be_in_a_bucket(reference, tmp_path, bucket, form):
    path = save_database(tmp_path / "input", form=form)
    for file in (each for each in (tmp_path / "input").rglob("*") if each.is_file()):
        bucket.write(str(file.relative_to(tmp_path / "input")), file.read_bytes())
    assert contents(make_store(tmp_path, **static_graph(f"{bucket}/{path.name}"))) == contents(reference)


def test_a_folder_as_people_keep_it(reference, tmp_path):
    frames, folder = shop_frames(), tmp_path / "an 'export' [1]"
    (folder / "orders").mkdir(parents=True)
    days = pd.to_datetime(frames["orders"]["date"]).dt.strftime("%d.%m.%Y")
    for at, part in enumerate((slice(300), slice(300, None))):
        frames["orders"].assign(date=days)[part].to_csv(folder / f"orders/{at}.csv", sep=";", decimal=",", index=False)
    frames["customers"].to_csv(folder / "customers.csv", index=False, encoding="utf-8-sig", na_rep="\\N")
    frames["order_lines"].to_csv(folder / "order_lines.tsv.gz", sep="\t", index=False)
    frames["products"].to_json(folder / "products.jsonl", orient="records", lines=True)
    (folder / "README.md").write_text("The shop")
    store = make_store(tmp_path, **static_graph(folder))
    assert contents(store) == contents(reference)
    assert "Not taken for tables, by their names: README.md" in notes(store)


def test_rows_that_are_still_in_sqlites_log_count(tmp_path):
    path = save_database(tmp_path, form="sqlite")
    with closing(sqlite3.connect(path)) as db:
        db.execute("PRAGMA journal_mode = WAL")
    first = make_store(tmp_path, **static_graph(path))
    assert sorted(each.name for each in tmp_path.glob("shop*")) == ["shop.sqlite"]
    with closing(sqlite3.connect(path)) as db:
        db.execute("INSERT INTO products VALUES ('p-99', 3)")
        db.commit()
        second = make_store(tmp_path, **static_graph(path))
    assert second.manifest.nodes == first.manifest.nodes + 1
    assert second.manifest.fingerprint != first.manifest.fingerprint


def test_a_moved_database_is_the_same_input(tmp_path):
    first = static_store(tmp_path / "here")
    moved = shutil.copytree(tmp_path / "here/shop", tmp_path / "there")
    assert make_store(tmp_path, **static_graph(moved)).manifest.fingerprint == first.manifest.fingerprint


@pytest.mark.parametrize("connect", [sqlite3.connect, duckdb.connect])
def test_declared_keys_are_taken_whatever_their_names(tmp_path, connect):
    with closing(connect(path := tmp_path / "odd.db")) as db:
        for statement in (
            'CREATE TABLE "a ""b""; c" (wing INT, room INT, size REAL, PRIMARY KEY (wing, room))',
            "CREATE TABLE guest (badge TEXT PRIMARY KEY, w INT, r INT, host TEXT, label INT, "
            'FOREIGN KEY (w, r) REFERENCES "a ""b""; c" (wing, room))',
            "CREATE TABLE stay (who TEXT REFERENCES guest (badge), nights INT)",
            'INSERT INTO "a ""b""; c" VALUES (1, 1, 9), (1, 2, 20), (2, 1, 30)',
            "INSERT INTO guest VALUES ('x', 1, 2, NULL, 0), ('y', 2, 1, NULL, 1), ('z', NULL, 1, NULL, 1)",
            "INSERT INTO stay VALUES ('z', 2), ('x', 1)",
        ):
            db.execute(statement).fetchall()
        db.commit()
    store = make_store(tmp_path, database=str(path), task={"target": "guest"})
    assert {name: (each["id"], each["foreign_keys"]) for name, each in settled(store).items()} == {
        'a "b"; c': (False, {}),
        "guest": ("badge", {"w,r": 'a "b"; c.wing,room'}),
        "stay": (False, {"who": "guest"}),
    }
    assert [sorted(edge[1:] for edge in store.edges(at)) for at in range(4)] == [
        [(0, 1), (1, 2)],
        [(0, 2), (1, 0)],
        [(1, 0), (2, 1)],
        [(0, 1), (2, 0)],
    ]


def test_sqlite_columns_may_mix_types(tmp_path):
    path = save_database(tmp_path, form="sqlite")
    with closing(sqlite3.connect(path)) as db:
        db.execute("ALTER TABLE products ADD COLUMN weight")
        db.execute("ALTER TABLE products ADD COLUMN photo")
        db.execute("UPDATE products SET weight = iif(price < 5, '', iif(price < 20, 2, '2.5')), photo = randomblob(99)")
        db.commit()
    store = make_store(tmp_path, **static_graph(path, {"products": {"scale": "none", "missing": 0}}))
    assert settled(store)["products"]["features"] == ["price", "weight"]
    assert store.x(3)[:, 1].tolist() == [0] * 2 + [2] * 6 + [2.5] * 4


def _text_file(folder):
    (folder / "shop.db").write_text("id,age\n")
    return folder / "shop.db"


def _cut_short(folder):
    path = save_database(folder, form="sqlite")
    path.write_bytes(path.read_bytes()[:9000])
    return path


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (_text_file, "neither a SQLite nor a DuckDB file"),
        (_cut_short, "cannot be read"),
        (lambda folder: folder / "shop.sqlit", "there is no file"),
        (lambda folder: folder, "has no tables"),
        (lambda folder: save_database(save_database(folder).parent, form="parquet"), "two tables named 'customers'"),
    ],
)
def test_what_is_no_database_is_refused(tmp_path, make, message):
    with pytest.raises(InputError, match=f"graph.database: .*{message}"):
        make_store(tmp_path, **static_graph(make(tmp_path)))
