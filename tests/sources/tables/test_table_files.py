"""Tables given as folders, patterns, DataFrames or headerless files give the same store as plain CSV files."""

import gzip
import io
import re
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import raygnn
from raygnn import InputError
from raygnn.sources.tables.files import text as text_module
from tests.support.graphs import make_store
from tests.support.tables import EDGES, NO_EDGES, NODES, build, contents, notes, write


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return contents(build(tmp_path_factory.mktemp("plain")))


def frame(text):
    table = pd.read_csv(io.StringIO(text), dtype=str)
    return table.astype({"age": float}) if "age" in table else table


def indexed(text):
    return frame(text).set_index(text.split(",")[0])


@pytest.mark.parametrize("pattern", ["", "/day=*", "/**/part-*"])
def test_folders_and_patterns(tmp_path, plain, place, pattern):
    header, *rows = NODES.splitlines(keepends=True)
    files = {
        "nodes/day=1/part-2.csv": (header + rows[0]).encode(),
        "nodes/day=1/part-10.csv.gz": gzip.compress(b'FOLD;kind;id;age\nValid;"dog, big";7;2\n'),
        "nodes/day=2/part-0.csv": (header + rows[2] + rows[3]).encode(),
        "nodes/day=2/part-1.csv": header.encode(),
        "nodes/day=2/part-2.csv": b"",
        "nodes/_SUCCESS": b"done",
        "nodes/_temporary/part-0.csv": b"half a file",
        "edges/day=0/part-0": pd.DataFrame({"source": [], "target": []}).to_parquet(index=False),
        "edges/day=1/part-0": frame(EDGES)[:3].to_parquet(index=False),
        "edges/day=1/part-1": frame(EDGES)[3:][["target", "source"]].to_parquet(index=False),
    }
    for name, content in files.items():
        place.write(name, content)
    nodes = {"path": f"{place}/nodes{pattern}", "label": "kind", "features": "age", "scale": "none"}
    assert contents(make_store(tmp_path, nodes=nodes, edges=f"{place}/edges{pattern}", split="fold")) == plain


@pytest.mark.parametrize("convert", [frame, lambda text: pa.table(frame(text)), indexed])
def test_tables_in_memory(tmp_path, plain, convert):
    nodes = {"path": convert(NODES), "label": "kind", "features": "age", "scale": "none"}
    assert contents(make_store(tmp_path, nodes=nodes, edges=convert(EDGES), split="fold")) == plain


def test_a_changed_table_in_memory_is_another_store(tmp_path):
    edges = frame(EDGES)
    stores = [
        raygnn.partition(graph={"edges": each, "split": {"train": 1}}, task="link_prediction", output=tmp_path / name)
        for name, each in {"a": edges, "b": edges.copy(), "c": edges[::-1]}.items()
    ]
    a, b, c = ((store.path / "manifest.json").read_text() for store in stores)
    assert a == b != c


def test_no_header_blanks_comments_ranges_and_binary_edges(tmp_path):
    files = {
        "labels": "% made by hand\n5   b\n  3 a \n% the last\n4000000000\ta\n",
        "x": "3\t1 2  3\n5\t4 5 6\n4000000000\t7 8 9\n",
        "mask": "5 eval\n3 train\n",
        "pairs": np.array([[3, 5], [4_000_000_000, 3]], "<u4").tobytes(),
    }
    write(tmp_path, files)
    features = {"path": tmp_path / "x", "header": False, "columns": "2..", "scale": "none"}
    store = make_store(
        tmp_path,
        nodes={"path": tmp_path / "labels", "header": False, "comment": "%", "label": 1, "features": features},
        edges={"path": tmp_path / "pairs", "format": "uint32"},
        split={"table": {"path": tmp_path / "mask", "header": False}, "column": 1},
    )
    splits = [{1: "a"}, {0: "b"}, {}, {2: "a"}]
    assert contents(store) == ([5, 3, 4_000_000_000], [(0, 1, 0), (1, 2, 1)], [[5, 6], [2, 3], [8, 9]], splits)


def test_rows_of_several_lines_across_blocks(tmp_path, monkeypatch):
    monkeypatch.setattr(text_module, "BLOCK_BYTES", 50)
    names = [f'a "{at}"\n,{"b" * (at % 70)}.' for at in range(200)]
    nodes = pd.DataFrame({"id": names, "age": range(200), "kind": 1, "fold": "train"})
    store = build(tmp_path, nodes.to_csv(index=False), "source,target\n")
    assert (store.user_ids(), store.x()[:, 0].tolist()) == (names, list(range(200)))


def test_another_encoding_and_thousands(tmp_path):
    nodes = "id;age;kind;fold\nZoë;1.234,5;é;train\n".encode("cp1252")
    store = build(tmp_path, nodes, "source,target\nZoë,Zoë\n", charset="cp1252", decimal=",")
    assert contents(store)[:3] == (["Zoë"], [(0, 0, 0)], [[1234.5]])


@pytest.mark.parametrize(
    ("decimal", "text"), [(",", "0.125"), (",", "1234.567"), (".", "1,234,567.5"), (".", "-1,234")]
)
def test_only_marks_between_thousands_are_removed(tmp_path, decimal, text):
    store = build(tmp_path, f"id;age;kind;fold\n1;{text};a;train\n", NO_EDGES, decimal=decimal)
    assert store.x()[0, 0] == np.float32(text.replace(",", ""))


@pytest.mark.parametrize("null", ["\\N", "NULL"])
def test_null_markers(tmp_path, plain, null):
    nodes = NODES.replace("d,0,,", f"d,{null},\\N,{null}")
    assert contents(build(tmp_path, nodes, missing=0)) == plain
    nodes = f'id,age,at,kind,fold\n1,{null},{null},a,train\n2,{null},"[1, 2]",a,train\n'
    assert build(tmp_path, nodes, NO_EDGES, ["age", "at"], missing=9).x().tolist() == [[9, 9, 9], [9, 1, 2]]


@pytest.mark.parametrize(("null", "message"), [("NULL", "counts as empty"), ("\\N", "an id is empty")])
def test_a_null_marker_is_not_a_node(tmp_path, null, message):
    write(tmp_path, {"edges": f"{EDGES}7,{null}\n"})
    with pytest.raises(InputError, match=f"line 6: .*{message}"):
        make_store(tmp_path, edges=tmp_path / "edges", task="link_prediction", split={"train": 1})


def test_a_frame_keeps_its_categories_and_its_row_numbers_are_not_features(tmp_path):
    nodes = pd.DataFrame({"id": [1, 2, 3], "kind": "a", "fold": "train", "age": pd.Categorical([10, 20, 10])})
    store = build(tmp_path, edges=NO_EDGES, features=["age.."], path=nodes.iloc[[2, 0, 1]])
    assert store.x().tolist() == [[1, 0], [1, 0], [0, 1]]


def test_decimals_as_classes(tmp_path):
    kinds = pa.array([Decimal(0), Decimal(1)], pa.decimal128(38, 9))
    nodes = pa.table({"id": [1, 2], "age": [1, 2], "kind": kinds, "fold": ["train"] * 2})
    assert build(tmp_path, nodes, NO_EDGES).split("train") == {0: 0, 1: 1}


def test_a_part_may_lack_only_columns_that_are_not_used(tmp_path):
    files = {"parts/a": NODES, "parts/b": "id,age,AGE,kind,fold\ne,5,6,cat,train\n"}
    assert build(tmp_path, files=files, path=tmp_path / "parts").x()[4] == 5
    with pytest.raises(InputError, match="parts/b lacks the column 'kind'"):
        build(tmp_path, files={"parts/b": "id,age,class,fold\ne,5,cat,train\n"}, path=tmp_path / "parts")


def test_unlabelled_rows_may_have_a_path_of_their_own(tmp_path):
    files, paths = {"parts/a": NODES, "parts/b": "id,age\ne,5\n"}, [tmp_path / "parts/a", tmp_path / "parts/b"]
    assert build(tmp_path, files=files, path=paths).split("other") == {3: None, 4: None}
    for other, path in ("id,age\ne,5\n", tmp_path / "parts"), ("id,age,class\ne,5,cat\n", paths), ("id\ne\n", paths):
        with pytest.raises(InputError, match="parts/b lacks the column"):
            build(tmp_path, files={"parts/b": other}, path=path, missing=0)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"a": EDGES, "b": "d,7\n"}, "have no column in common"),
        ({"a": EDGES, "target=7/a": "source\n7\n", "b": "source,to\n7,7\n"}, "lacks the column 'target'"),
    ],
)
def test_folders_that_are_not_one_table(tmp_path, place, files, message):
    for name, content in files.items():
        place.write(f"edges/{name}", content.encode())
    with pytest.raises(InputError, match=message):
        build(tmp_path, edge_keys={"path": f"{place}/edges"})


def test_a_range_of_labels_is_not_a_feature(tmp_path):
    write(tmp_path, {"rows": "id,source,target,time,a,b\n1,1,2,1,0,1\n2,2,1,2,1,0\n"})
    table, split = {"path": tmp_path / "rows", "label": "a..b"}, {"train": 1}
    nodes = table | {"features": {"path": tmp_path / "rows"}}
    assert make_store(tmp_path, nodes=nodes, edges=tmp_path / "rows", split=split).x().shape == (2, 2)
    edges = table | {"time": "time", "features": ["id", "a", "b"]}
    targets = make_store(tmp_path, edges=edges, task="edge_regression", split=split).manifest.targets
    assert [group.name for group in targets.edges.features] == ["id"]


def test_ids_come_back_as_they_were_given(tmp_path):
    ids = ["9223372036854775807", "9999999999999999999", "1e3", "1000", "+1", "NA", "null", "1.0"]
    nodes = "id,age,kind,fold\n" + "".join(f"{each},1,a,train\n" for each in ids)
    store = build(tmp_path, nodes, "source,target\nNA,1e3\n")
    assert (store.user_ids(), store.edges()) == (ids, [(0, 5, 2)])


def test_repeated_rows_and_unknown_ids_are_dropped_only_with_a_warning(tmp_path, plain):
    store = build(tmp_path, NODES + "007,1.5,cat,train\n" * 2)
    assert contents(store) == plain and "Warning: merged 2 repeated rows" in notes(store)
    changed = NODES + "d,9,,\n"
    assert contents(build(tmp_path, changed, duplicates="first")) == plain
    store = build(tmp_path, changed, duplicates="last")
    assert store.x()[3] == 9 and "For 1 id they differ, and the last was kept" in notes(store)
    store = build(tmp_path, edges=EDGES.replace("d,d", "x,d\nd,d\n7,"), edge_keys={"unknown_ids": "drop"})
    assert contents(store) == plain and "Warning: dropped 2 edges with unknown ids" in notes(store)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"nodes": NODES + "d,9,,\n7,1,,\n"},
            "(2 such ids in all). Keep one row for each node, or set graph.nodes.dup",
        ),
        (
            {"edges": EDGES + "x,7\n"},
            "(1 such edge in all). Add the missing nodes, or drop these edges with graph.edges",
        ),
        ({"edges": EDGES + "# the end\n"}, 'line 6: 1 value, where the header has 2. Set comment: "#"'),
        ({"edges": "# from to\n7 7\n", "edge_keys": {"header": False}}, 'comments, set comment: "#"'),
        ({"edges": EDGES + EDGES}, "line 6: the header is there again"),
        ({"edges": 'source,target,note\n7,d,"a\nd,7,b\nd,d,"c\n'}, "line 2: a value starts with a quote"),
        ({"edges": pa.table({"source": [b"\xff"], "target": ["7"]})}, "is binary. Store ids as integers or text"),
        ({"edges": pa.table({"source": pa.array([7], pa.decimal256(76)), "target": [7]})}, "Store ids as integers"),
        ({"path": pd.DataFrame({"id": [1], "age": pd.cut([1], 2)})}, "a column has a type that cannot be read"),
        ({"edges": "7,7\n"}, "or else set header: false"),
        ({"edges": "7\n", "edge_keys": {"header": False}}, "Without a header, they are 0 to 0"),
        ({"edges": b"12345", "edge_keys": {"format": "uint32"}}, "has 5 bytes, and a pair of uint32 takes 8"),
        ({"nodes": NODES.replace("1.5", '"1,500"')}, 'decimal: "," or decimal: "."'),
        ({"features": ["fold..age"]}, "Turn the range round"),
        ({"features": ["age.."]}, "the label 'kind' cannot also be a feature"),
        ({"charset": "klingon"}, "is not an encoding of text"),
        ({"path": "nowhere/*.csv"}, "there is no file"),
        ({"path": pd.DataFrame({"id": [1, "a"]})}, "Give each column one type"),
    ],
)
def test_what_is_ambiguous_or_wrong_is_named(tmp_path, keys, message):
    with pytest.raises(InputError, match=re.escape(message)):
        build(tmp_path, **keys)
