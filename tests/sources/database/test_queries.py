"""A query reads the database's tables, and can do nothing else."""

import duckdb
import pytest

from raygnn import InputError
from raygnn.sources.database.queries import Query
from tests.support.databases import settled, shop_frames, static_store


def test_queries_read_stored_tables_and_each_other(tmp_path):
    tables = {
        "orders": {"query": "FROM Orders WHERE 'é;' <> '' AND month(date) <= 6; -- the stored table"},
        "order_lines": {"query": "FROM order_lines SEMI JOIN orders USING (order_id)"},
        "spending": {"query": "SELECT customer_id, count(*) AS visits, sum(order_id) AS odd FROM orders GROUP BY 1"},
    }
    store = static_store(tmp_path, tables={name: each | {"scale": "none"} for name, each in tables.items()})
    orders = shop_frames()["orders"]
    early = orders[[day.month <= 6 for day in orders["date"]]]
    assert list(settled(store)).index("spending") == 4
    assert store.user_ids(2) == early["order_id"].tolist()
    assert store.x(4).tolist() == early.groupby("customer_id")["order_id"].agg(["count", "sum"]).to_numpy().tolist()


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("SELEC 1", 'syntax error at or near "SELEC"'),
        ("SELECT totl FROM orders", 'it failed: .*"totl".*total'),
        ("FROM ordrs", "it failed: .*ordrs"),
        ("SELECT 1 AS a FROM customers WHERE city::INT > 0", "it failed: .*convert"),
        ("DROP TABLE orders", "a query can only read"),
        ("FROM orders; FROM orders", "Write one SELECT statement"),
        ("COPY orders TO '{folder}/out.csv'", "a query can only read"),
        ("ATTACH '{folder}/out.db'", "a query can only read"),
        ("FROM read_csv('{folder}/secret.csv')", "cannot call read_csv"),
        ("FROM query('FROM orders')", "cannot call query"),
        ("FROM '{folder}/secret.csv'", "it failed"),
        ("FROM '{folder}/shop/orders.csv'", "it failed"),
        ("FROM orders WHERE date < current_date", "current_date differs from run to run"),
        ("SELECT *, random() FROM orders", "random differs from run to run"),
        ("SELECT age(date) FROM orders", "age counts from today"),
        ("FROM orders USING SAMPLE 10", "Give it a seed"),
        ("FROM extra", "it reads extra, which depends on its result"),
        ("SELECT sum(hash(range)) FROM range(10000000000000)", "it has not ended after 0.5 s"),
    ],
)
def test_a_bad_query_is_refused_and_changes_nothing(tmp_path, query, message):
    (tmp_path / "secret.csv").write_text("customer_id,pin\n1001,7\n")
    tables, timeout_s = {"extra": {"query": query.format(folder=tmp_path)}}, 0.5 if "ended" in message else 600
    with pytest.raises(InputError, match=f"graph.database.tables.extra.query: .*{message}"):
        static_store(tmp_path, shop_frames(20, 40), tables=tables, query_timeout_s=timeout_s)
    assert not list(tmp_path.glob("out*"))


@pytest.mark.parametrize("text", ["FROM read_text('{}')", "FROM glob('{}*')"])
def test_the_connection_itself_reaches_no_other_file(tmp_path, text):
    (secret := tmp_path / "secret").write_text("7")
    with pytest.raises(InputError, match="Permission Error"):
        Query(text.format(secret), "query", frozenset()).save({}, tmp_path / "result", 600)


def test_a_view_in_the_database_reaches_no_other_file(tmp_path):
    (secret := tmp_path / "secret.csv").write_text("customer_id,pin\n1001,7\n")
    with duckdb.connect(tmp_path / "shop.duckdb") as db:
        db.execute(f"CREATE VIEW pins AS FROM '{secret}'").fetchall()
    with pytest.raises(InputError, match=r"the table pins of .* cannot be read"):
        static_store(tmp_path, form="duckdb", tables={"pins": {}})
