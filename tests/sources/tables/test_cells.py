"""Messy cells (spellings, null markers, number and date formats) give a clean table's graph, or a helpful error."""

import csv
import io
import random
import re
import unicodedata
from contextlib import suppress
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from raygnn import InputError
from raygnn.graph.dataflow.tasks import chunks_of
from raygnn.graph.format.build_config import BuildConfig
from raygnn.graph.format.schema import FeatureGroup
from raygnn.sources.listed_ids import nodes_of
from raygnn.sources.readers import choose_source
from raygnn.spec.dates import begins_with_a_date, parse_dates
from raygnn.spec.loading.loader import load_spec
from tests.support.steps import new_steps
from tests.support.tables import NO_EDGES, build, write


def text(delimiter=",", **columns):
    csv.writer(out := io.StringIO(), delimiter=delimiter).writerows([columns, *zip(*columns.values(), strict=True)])
    return out.getvalue()


@pytest.fixture
def read(tmp_path):
    """Reads tables as far as the builder's input, in which features are not yet scaled."""

    def read(nodes=None, edges=NO_EDGES, edge_keys=None, trained=(), **keys):
        write(tmp_path, {"nodes": nodes or "", "edges": edges})
        graph = {"edges": {"path": tmp_path / "edges", **(edge_keys or {})}}
        graph |= {"nodes": {"path": tmp_path / "nodes", **keys}} if nodes else {}
        spec = load_spec({"graph": graph, "task": "node_classification" if "label" in keys else "link_prediction"})
        build_config = BuildConfig(spec.task, node_features={"node": list(trained)})
        with choose_source(spec.graph, build_config, None, None).open(new_steps(tmp_path)) as found:
            each, labels = found.nodes[0], found.labels
            x = [chunk.toarray() if hasattr(chunk, "toarray") else chunk for chunk in each.features()]
            return {
                "ids": [id for ids in chunks_of(each.ids) for id in ids.to_pylist()],
                "edges": [pair for c in found.edges[0].chunks() for pair in zip(c.source, c.target, strict=True)],
                "x": np.vstack(x) if x else None,
                "categories": [group.categories for group in each.groups],
                "labels": labels.y is not None and [labels.classes[y] if y >= 0 else None for y in labels.y.read()],
                "time": each.time and each.time.values.read(),
            }

    return read


def table(cells, form=text, **more):
    columns = {"id": list(range(len(cells))), "c": cells, **more}
    return pa.table(columns) if form == "parquet" else form(**columns)


def semicolons(**columns):
    return text(";", **columns)


COMPOSED, DECOMPOSED = (unicodedata.normalize(form, "café") for form in ("NFC", "NFD"))


@pytest.mark.parametrize(
    ("cells", "keys", "labels"),
    [
        ("0 1 NA None nan ? unknown", {}, [0, 1, *[None] * 5]),
        ("cat dog NA NULL #N/A N/A None", {}, ["cat", "dog", *[None] * 5]),
        ("none mild severe", {}, ["none", "mild", "severe"]),
        ("good GOOD good fraud", {}, ["good", "good", "good", "fraud"]),
        (f"{COMPOSED} {DECOMPOSED} tea", {}, [COMPOSED, COMPOSED, "tea"]),
        ("good GOOD NA", {"match_case": True, "na_values": []}, ["good", "GOOD", "NA"]),
        ("a b Unknown", {"unlabelled": "unknown"}, ["a", "b", None]),
        ("-1 1 1", {}, [-1, 1, 1]),
        ("-2 -1 0 1", {}, [-2, -1, 0, 1]),
        ("+ - +", {}, ["+", "-", "+"]),
    ],
)
def test_labels(read, cells, keys, labels):
    assert read(table(cells.split()), label="c", **keys)["labels"] == labels


@pytest.mark.parametrize("cells", ["EU US NA", "Mild Severe None", "0 1 -1", "1 2 -100", "cat dog unknown", "a b -"])
def test_a_label_that_may_be_none_is_refused_and_both_remedies_work(read, cells):
    nodes, word = table(cells.split()), cells.split()[-1]
    with pytest.raises(InputError, match=re.escape(f"unlabelled: ['{word}'] if it means none, or na_values: []")):
        read(nodes, label="c")
    assert read(nodes, label="c", unlabelled=[word])["labels"][-1] is None
    assert str(read(nodes, label="c", na_values=[])["labels"][-1]) == word


def test_letters_in_both_cases_are_refused_as_ambiguous(read):
    nodes = table(list("AaBb"))
    with pytest.raises(InputError, match=r"has both 'A' and 'a'\. Give this table match_case"):
        read(nodes, label="c")
    assert read(nodes, label="c", match_case=True)["labels"] == list("AaBb")
    assert read(nodes, label="c", match_case=False)["labels"] == list("aabb")


@pytest.mark.parametrize("form", [text, "parquet"])
@pytest.mark.parametrize(
    ("cells", "meant"),
    [
        ("Lyon LYON Lyon Graz NULL nan None", ["Lyon", "Lyon", "Lyon", "Graz", None, None, None]),
        ("DE NA ZA N/A", ["DE", "NA", "ZA", None]),
        ("None Low High", ["None", "Low", "High"]),
        ("m M f F", list("mmff")),
        ("02139 10001 02139", ["02139", "10001", "02139"]),
        ("18-24 25-34 S 42", ["18-24", "25-34", "S", "42"]),
    ],
)
def test_categories_are_those_of_pandas_on_the_clean_column(read, form, cells, meant):
    found, expected = read(table(cells.split(), form), features="c"), pd.get_dummies(pd.Series(meant))
    assert found["categories"] == [list(expected)] and (found["x"] == expected.to_numpy()).all()


def test_json_lines_and_a_frame_give_the_graph_of_csv(read):
    frame = pd.DataFrame({"id": [1.0, 2.0], "c": ["1,200.5", "3"], "d": ["13/01/2024", "01/02/2024"], "y": ["a", "NA"]})
    files = frame.to_csv(index=False), frame.to_json(orient="records", lines=True)
    given = [{"nodes": each} for each in files] + [{"nodes": "unused", "path": frame}]
    for found in (read(**keys, features=["c", "d"], label="y") for keys in given):
        assert (found["ids"], found["labels"]) == ([1, 2], ["a", None])
        assert found["x"].tolist() == [[1200.5, 19_735], [3, 19_754]]


def test_categories_are_matched_to_those_of_the_trained_model(read):
    trained = [FeatureGroup("c", 4, ["A", "NULL", "a", "red"])]
    assert read(table(["RED", "a", "NULL", "A"]), features="c", trained=trained)["x"].argmax(1).tolist() == [3, 2, 1, 0]


@pytest.mark.parametrize(
    ("cells", "form", "more", "numbers"),
    [
        (["1,200.5", "3", "NA"], text, {}, [1200.5, 3, np.nan]),
        (["1,200.5", "1,500"], "parquet", {}, [1200.5, 1500]),
        (["1.200,5", "1.500", "-0,25"], semicolons, {}, [1200.5, 1500, -0.25]),
        (["1 200,5", "1\u202f000\u202f000"], text, {}, [1200.5, 1e6]),
        (["1'200", "\u221212'345.5"], text, {}, [1200, -12345.5]),
        (["950", "1.500"], semicolons, {"d": ["2,5", "1"]}, [950, 1500]),
        (["950", "1,500"], text, {"d": ["2.5", "1"]}, [950, 1500]),
        (["1.500", "2.125"], text, {}, [1.5, 2.125]),
        (["1.500", "1.234.567"], text, {}, [1500, 1234567]),
        (["$1,200.50", "-$3"], text, {}, [1200.5, -3]),
        (["(1,200.50)", "3-", "4"], text, {}, [-1200.5, -3, 4]),
        (["12.5%", "50 %"], text, {}, [0.125, 0.5]),
    ],
)
def test_numbers(read, cells, form, more, numbers):
    found = read(table(cells, form, **more), features=["c", *more])
    np.testing.assert_array_equal(found["x"][:, 0], numbers)


def test_a_placeholder_number_can_be_declared(read):
    found = read(table([-999.0, 2], "parquet"), features="c", na_values=-999)
    np.testing.assert_array_equal(found["x"], [[np.nan], [2]])


@pytest.mark.parametrize(
    ("cells", "form", "message"),
    [
        (["950", "1.500"], semicolons, 'decimal: ","'),
        (["950", "1,500"], "parquet", 'decimal: ","'),
        (["1.5", "2,5"], text, "line 3: .* with one decimal mark and in one unit, like 1234.5$"),
        (["$1", "€2"], text, "line 2: .* not a number"),
        (["1", "2", "old"], text, r"line 4: .* na_values: \['old'\]. Or else mend it$"),
        (["1", "2", "3+"] * 2, text, "encoding: category"),
        (["01/02/2024", "03/04/2024"], text, "date_order: day_first or date_order: month_first"),
        (["13/01/2024", "14/01/2024", "01/15/2024"], text, "line 4: .* read day first"),
        (["24-01-13", "24-01-14"], text, "line 2: .* not a date"),
        (["2024/01/13", "2024/02/30"], text, "line 3: .* not a date"),
    ],
)
def test_doubtful_numbers_and_dates_are_refused(read, cells, form, message):
    with pytest.raises(InputError, match=message):
        read(table(cells, form), features="c")


MOMENTS = pd.to_datetime(["2024-02-01 00:05:07.25", "2024-01-13 12:30:00.00", "1999-09-30 23:59:59.00"], utc=True)


@pytest.mark.parametrize(
    ("written", "unit"),
    [
        ("%d/%m/%Y", "D"),
        ("%m/%d/%y %I:%M %p", "min"),
        ("%d.%m.%Y %H:%M:%S", "s"),
        ("%Y/%m/%d", "D"),
        ("%d-%b-%y", "D"),
        ("%B %d, %Y", "D"),
        ("%a, %d %b %Y %H:%M:%S %z", "s"),
        ("%Y-%m-%d %H:%M:%S.%f000 UTC", "us"),
    ],
)
def test_dates_as_features_and_as_times(read, written, unit):
    cells = list(MOMENTS.tz_convert("-03:30" if "%z" in written else "UTC").strftime(written))
    seconds = [each.timestamp() for each in MOMENTS.floor(unit)]
    found = read(table(cells, "parquet" if unit == "D" else text), features="c", time="c")
    assert found["time"].tolist() == seconds and found["x"][:, 0].tolist() == [each / 86_400 for each in seconds]


def test_the_order_of_a_date_comes_from_the_job_or_from_the_table(read):
    february = pd.Timestamp("2024-02-01", tz="UTC").timestamp()
    assert read(table(["01/02/2024"]), time="c", date_order="day_first")["time"] == [february]
    assert read(table(["02/01/2024"], d=["02/13/2024"]), time="c", features="d")["time"] == [february]


def test_no_text_makes_the_parser_of_dates_fail():
    pieces, draw = ["2024", "13", "1", "00", "Jan", "sept", "T", "Z", "pm", "٣", *"/-.:+, "], random.Random(0)
    texts = ["".join(draw.choices(pieces, k=draw.randint(0, 9))) for _ in range(20_000)]
    seconds = parse_dates(pa.array(texts), lambda: "day_first")
    dates = [each for each, found in zip(texts, seconds, strict=True) if not np.isnan(found)]
    assert sum(map(begins_with_a_date, texts)) > 0 and all(re.search(r"\d", each) for each in dates) and dates


@pytest.mark.slow
def test_no_cells_give_a_traceback(read):
    pieces, draw = ["1", "500", "0", "NA", "e+", "2024", "a", "true", *",.' -/%$[]"], random.Random(0)
    accepted = 0
    for _ in range(150):
        cells = ["".join(draw.choices(pieces, k=draw.randint(1, 4))) for _ in range(3)]
        with suppress(InputError):
            accepted += bool(read(table(cells), **{draw.choice(["features", "label", "time", "id"]): "c"}))
    assert 0 < accepted < 150


@pytest.mark.parametrize(
    "ids",
    [
        text(id=["2.0", "100000.00"]),
        text(id=["2.000000000000000000e+00", "1e+05"]),
        pa.table({"id": [2.0, 1e5]}),
        pa.table({"id": pa.array([Decimal(2), Decimal(100_000)], pa.decimal128(12, 2))}),
    ],
)
def test_whole_numbers_are_the_same_ids_in_any_form(read, ids):
    if isinstance(ids, str):
        first, second = ids.split()[1:]
        edges = text(source=[first], target=[second])
    else:
        edges = pa.table({"source": ids["id"][:1], "target": ids["id"][1:]})
    for found in (read(ids, "source,target\n2,100000\n"), read("id\n2\n100000\n", edges), read(None, edges)):
        assert (found["ids"], found["edges"]) == ([2, 100_000], [(0, 1)])


def test_other_ids_stay_as_they_are_written(read):
    assert read(None, "source,target\n007,7\n7.0,7\n")["ids"] == ["007", "7"]
    assert read(None, "source,target\n1.0,1.10\n1.1,1.0\n")["edges"] == [(0, 1), (2, 0)]
    assert read("id\n1.0\n1.1\n1\n", "source,target\n1.0,1\n")["edges"] == [(0, 2)]
    assert read(None, "source,target\nZA,NA\n")["ids"] == ["ZA", "NA"]
    assert read(None, "source,target\n7,NULL\n", {"na_values": []})["ids"] == ["7", "NULL"]
    assert read(None, "source,target\n7,nan\n7,8\n", {"unknown_ids": "drop"})["ids"] == [7, 8]


def test_listed_ids_may_be_floats(tmp_path):
    store = build(tmp_path, "id,age,kind,fold\n5,1,a,train\n2,1,b,train\n7,1,b,NA\n", NO_EDGES)
    assert nodes_of(["2.0"], "seeds", store.path, store.manifest, 0).tolist() == [store.global_id()[1]]
    assert store.split("other") == {2: "b"}


NODES = text(id=range(1, 41))


def pairs(form, count=40):
    return text(source=[form.format(at) for at in range(1, count + 1)], target=[1] * count)


@pytest.mark.parametrize(
    ("nodes", "edges", "keys", "message"),
    [
        ("id\n1\n1.23E+15\n", NO_EDGES, {}, "line 3: the id 1.23E.15 .* rounded"),
        (None, "source,target\n1,9007199254740993.0\n", {}, "rounded"),
        (NODES, pa.table({"source": pa.array([2**24], pa.float32()), "target": [1]}), {}, "16777216 .* rounded"),
        (NODES, pairs("{}") + "1.23E+15,1\n", {"unknown_ids": "drop"}, "line 42: .* rounded"),
        ("id\nu1\nnan\n", NO_EDGES, {}, "line 3: the id is 'nan'"),
        (None, "source,target\n7,NULL\n", {}, "counts as empty unless this table has na_values"),
        (NODES, pairs("{}") + "007,1\n", {}, "has '007' where the nodes have '7'. Write the ids alike in both$"),
        (NODES, pairs("user_{}"), {"unknown_ids": "drop"}, "would drop 40 of 40 edges.* 'user_1' where the nodes"),
        ("id\nann\nbo\n", "source,target\nann,bo\nann,bo\nANN,bo\n", {}, "has 'ANN' where the nodes have 'ann'"),
        (NODES, pairs("{}000"), {}, "Check that the right columns .* missing nodes$"),
        (NODES, pairs("{}000"), {"unknown_ids": "drop"}, "would drop 40 of 40 edges"),
        (NODES, pairs("{}", 42), {}, "unknown_ids: drop$"),
    ],
)
def test_ids_are_refused_with_a_remedy_that_keeps_the_data(read, nodes, edges, keys, message):
    with pytest.raises(InputError, match=message):
        read(nodes, edges, keys)


def test_a_small_node_table_may_select_from_a_large_edge_table(read):
    assert len(read(NODES, pairs("{}", 2000), {"unknown_ids": "drop"})["edges"]) == 40


def test_keeping_the_first_row_is_not_advised_where_most_would_go(read):
    with pytest.raises(InputError, match=r"Its 6 rows have only 2 ids.* into one$"):
        read(text(id=[1, 2] * 3, c=range(6)), features="c")
