"""Node and edge tables become a store with the right ids, features, labels and edges, or are refused."""

import gzip
import json
import re

import numpy as np
import pyarrow as pa
import pytest

from raygnn import InputError
from raygnn.graph.format import chunks
from tests.support.tables import EDGES, NODES, build


def rewrite(separator):
    return lambda text: text.replace(",", separator).replace(f"dog{separator}", "dog,")


@pytest.mark.parametrize(
    "change",
    [
        str,
        rewrite("\t"),
        rewrite(";"),
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: "\n" + text.replace("\n", "\n\n"),
        lambda text: text.replace("id,age", " ID , Age").replace("source,", "Source, ").replace(",7", ", 7"),
        lambda text: gzip.compress(text.encode()),
        lambda text: text.encode("utf-16"),
        lambda text: text.replace("\n", "\r"),
        lambda text: rewrite(";")(text).replace("1.5", "1,5") + ";;;\n",
        lambda text: "Export of 3 May, 2024\n,,\n" + text,
    ],
)
def test_text_tables_with_text_ids_and_labels(tmp_path, change):
    store = build(tmp_path, change(NODES), change(EDGES))
    assert store.user_ids() == ["007", "7", "b'c", "d"]
    assert store.edges() == [(0, 0, 1), (1, 1, 2), (2, 3, 3), (3, 0, 1)]
    assert store.x().tolist() == [[1.5], [2], [-300], [0]]
    splits = [store.split(name) for name in ("train", "val", "test", "other")]
    assert splits == [{0: "cat"}, {1: "dog, big"}, {2: "cat"}, {3: None}]


def test_parquet_nodes_with_long_ids_and_lists_beside_text_edges(tmp_path):
    big = 9_007_199_254_740_993_001
    columns = {
        "id": [big, big + 1],
        "kind": [2.0, float("nan")],
        "fold": ["train", "test"],
        "vector": [[1.0, 2.0], [3.0, 4.0]],
        "flag": [True, False],
        "land": pa.array(["se", "fi"]).dictionary_encode(),
    }
    store = build(tmp_path, pa.table(columns), f"source,target\n{big + 1},{big}\n", ["vector", "flag", "land"])
    assert (store.user_ids(), store.edges(), store.split("train")) == ([big, big + 1], [(0, 1, 0)], {0: 2})
    assert store.x().tolist() == [[1, 2, 1, 0, 1], [3, 4, 0, 1, 0]]
    assert any("for having no label: 1 node" in note for note in store.manifest.notes)


@pytest.mark.slow
def test_many_rows_keep_their_order_across_chunks_and_files(tmp_path, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_BYTES", 1)
    monkeypatch.setattr(chunks, "CHUNK_EDGES", 1000)
    random = np.random.default_rng(0)
    names, pairs = random.permutation(5000).tolist(), random.integers(5000, size=(150_000, 2)).tolist()
    nodes = "id,a,kind\n" + "".join(f"{name},{row},{row % 3}\n" for row, name in enumerate(names))
    edges = "source,target\n" + "".join(f"{names[source]},{names[target]}\n" for source, target in pairs)
    files = {
        "ones.json": json.dumps({name: [name % 4] * (1 + name % 2) for name in range(5001)}),
        "more.csv": "b,id\n" + "".join(f"{-name},{name}\n" for name in range(5000)),
    }
    store = build(tmp_path, nodes, edges, ["a", {"path": "ones.json"}, {"path": "more.csv"}], files, {"train": 1})
    assert (store.user_ids(), store.manifest.targets.classes) == (names, [0, 1, 2])
    assert [ends for _, *ends in store.edges()] == pairs
    assert (store.x() == np.column_stack([range(5000), np.eye(4)[np.array(names) % 4], np.negative(names)])).all()
    assert any("1 id that no node has, such as '5000'" in note for note in store.manifest.notes)


def test_names_and_paths_stay_text(tmp_path):
    column, folder = 'a"); DROP TABLE nodes; --', tmp_path / "it's [a] day=1 *"
    folder.mkdir()
    store = build(folder, NODES.replace("age", '"a""); DROP TABLE nodes; --"'), features=[column])
    assert store.manifest.node_types[0].features.groups[0].name == column


def test_codes_are_categories_when_asked_or_when_parquet_says_text(tmp_path):
    assert build(tmp_path, features=[{"column": "age", "encoding": "category"}]).x().argmax(axis=1).tolist() == [
        2,
        3,
        0,
        1,
    ]
    table = pa.table({"id": [1, 2, 3], "kind": list("aba"), "zip": ["02139", "", "10001"], "size": [10, 2, 10]})
    features = ["zip", {"column": "size", "encoding": "category"}]
    store = build(tmp_path, table, "source,target\n", features, split={"train": 1})
    assert store.x().tolist() == [[1, 0, 1, 0], [0, 0, 0, 1], [0, 1, 1, 0]]


def as_json(text, **keys):
    return {"features": [{"path": "x.json", **keys}], "files": {"x.json": text}}


ALL_IDS = '{"007": %s, "7": [1, 2], "b\'c": [0, 1], "d": [3, 4]}'


def test_json_values(tmp_path):
    assert build(tmp_path, **as_json(ALL_IDS % "[0.5, -1]")).x()[:2].tolist() == [[0.5, -1], [1, 2]]
    assert build(tmp_path, **as_json(ALL_IDS % "[5, 5]", encoding="indices", width=7)).x()[0].tolist() == [0] * 5 + [
        1,
        0,
    ]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"features": ["agee"]},
            "no column 'agee'. Did you mean 'age'?",
        ),
        ({"features": [{"path": "nodez.csv"}]}, "nodez.csv. Did you mean 'nodes.csv'?"),
        ({"edges": EDGES + "\n7,x\ny,7\n"}, "edges.csv, line 7: 'x' is not an id in"),
        ({"edges": EDGES + "7,\n"}, "line 6: an id is empty (1 such edge in all)"),
        ({"edges": EDGES + "7,7,7\n"}, "line 6: 3 values, where the header has 2"),
        ({"features": ["age", "KIND"]}, "the label 'kind' cannot also be a feature"),
        ({"label": "age", "features": []}, "holds 1.5, which is not a class"),
        ({"edges": 'source\ttarget\tnote\n7\t7\t"big\nd\td\t12"\n'}, "a value starts with a quote"),
        ({"edges": gzip.compress(EDGES.encode())[:12] + b"damaged" * 9}, "cannot be read as a table"),
        ({"nodes": NODES.replace("1.5", '"[1, 5]"')}, "line 3: age has 1 value, where others have 2"),
        ({"edges": ""}, "edges.csv is empty"),
        ({"nodes": NODES.replace("-3e2", "NaN")}, "nodes.csv, line 4: age is missing or NaN"),
        ({"nodes": NODES.replace("-3e2", "")}, "nodes.csv, line 4: age is missing or NaN"),
        ({"nodes": NODES.replace("-3e2", "1e50")}, "line 4: age is infinite or too large"),
        ({"nodes": NODES.replace("-3e2", "old")}, "line 4: age is 'old', which is not a number"),
        ({"nodes": NODES + "7,1,cat,\n"}, "line 6: the id '7' is there already"),
        ({"nodes": NODES + ",1,cat,\n"}, "line 6: id is empty"),
        ({"nodes": NODES.replace("test", "later")}, "line 4: fold is 'later', which is not a split"),
        ({"nodes": NODES.replace("train", "test")}, "the training split has no labelled node"),
        ({"nodes": NODES.replace("cat", "ké").encode("latin-1")}, "not UTF-8"),
        ({"nodes": NODES.encode("utf-16-le")}, "charset: utf-16-le"),
        ({"nodes": b"PK\x03\x04 and so on"}, "is a workbook or zip archive"),
        ({"nodes": NODES.splitlines()[0]}, "has no rows"),
        ({"nodes": b"PAR1 and no more"}, "cannot be read as a table"),
        (as_json('{"007": [1]}'), "has no features for 3 nodes, such as '7'"),
        (as_json(ALL_IDS % "[1, 2]"), "Add encoding: values or encoding: indices"),
        (as_json(ALL_IDS % "[0.5]"), "id '007': 1 values, where 2 are expected"),
        (as_json(ALL_IDS % "[0.5, null]"), "id '007': value 1 of x.json is missing"),
        (as_json(ALL_IDS % "[NaN]"), "is not one JSON object"),
        (as_json(ALL_IDS % '"a"'), "expected a list of numbers"),
        (as_json(ALL_IDS % "[9]", width=5), "has the index 9"),
    ],
)
def test_bad_tables_are_refused_with_the_location(tmp_path, keys, message):
    with pytest.raises(InputError, match=re.escape(message)):
        build(tmp_path, **keys)
    assert not list(tmp_path.glob("*/store")) and not list(tmp_path.glob("*/.raygnn-draft*"))
