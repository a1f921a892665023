"""Every file format gives the same rows as plain CSV, and a bad file is refused with its name and line."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
import re
from functools import partial

import pandas as pd
import pyarrow as pa
import pytest

from raygnn import InputError
from raygnn.sources.listed_ids import read_ids
from raygnn.sources.tables.files import text
from tests.support.table_rows import read, reader
from tests.support.tables import build, contents

FRAME = pd.DataFrame({"id": [101, 102, 103], "city": ["Lyon", None, "Gräz"], "age": [1.5, 2.0, 3.0]})
CSV, JSON = FRAME.to_csv(index=False).encode(), FRAME.to_json(orient="records", lines=True).encode()
ROWS = {"id": ["101", "102", "103"], "city": ["Lyon", None, "Gräz"], "age": ["1.5", "2.0", "3.0"]}
TYPED = pa.table(FRAME).to_pydict()
PACKERS = {"gz": gzip.compress, "bz2": bz2.compress} | {
    ending: partial(pa.compress, codec=codec, asbytes=True)
    for ending, codec in {"zst": "zstd", "lz4": "lz4", "br": "brotli"}.items()
}


def arrow(frame, new=pa.ipc.new_file):
    table = pa.table(frame)
    with new(sink := io.BytesIO(), table.schema) as writer:
        writer.write_table(table, max_chunksize=2)
    return sink.getvalue()


@pytest.mark.parametrize("ending", PACKERS)
def test_compressed_files_and_empty_parts(tmp_path, ending):
    pack = PACKERS[ending]
    files = {"0": pack(b""), "1": pack(b"id,other\n"), "2": pack(CSV), "3": pack(b"\n"), "4": pack(JSON)}
    files = {f"{name}.{ending}": content for name, content in files.items()} | {".2.crc": b"crc\0", "_SUCCESS": b""}
    assert read(tmp_path, files) == {name: cells * 2 for name, cells in ROWS.items()}
    with pytest.raises(InputError, match="cannot be read as a table"):
        read(tmp_path, {f"2.{ending}": pack(CSV)[:-9]})


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
def test_arrow_files_and_streams(tmp_path, new):
    assert read(tmp_path, {"0": arrow(pd.DataFrame({"id": []}), new), "1": arrow(FRAME, new)}) == TYPED
    nodes = arrow(FRAME.assign(kind="a", fold="train", age=pd.Categorical([10, 20, 10])), new)
    assert build(tmp_path, nodes, "source,target\n").x().tolist() == [[1, 0], [0, 1], [1, 0]]


@pytest.mark.parametrize("save", [pd.DataFrame.to_parquet, arrow])
@pytest.mark.parametrize("index", [pd.RangeIndex(101, 104), pd.Index([101, 103, 102])])
@pytest.mark.parametrize("name", ["id", None])
def test_a_pandas_index_holds_ids_and_is_in_no_range(tmp_path, save, index, name):
    with reader(tmp_path, {"0": save(FRAME[["city", "age"]].set_axis(index.rename(name)))}, ["id", ".."]) as table:
        assert [table.names[at] for at in table.find_all("..", "")] == ["city", "age"]
        assert table.load([table.find("id", "")]).column(1).to_pylist() == list(index)


def test_the_unnamed_first_column_of_to_csv_holds_the_ids_unless_another_may(tmp_path):
    nodes = pd.DataFrame({"age": [1, 2], "kind": "a", "fold": "train"}, ["u", "v"])
    keys = {"edges": "source,target\nv,u\n", "features": ["..age"]}
    expected = ["u", "v"], [(0, 1, 0)], [[1], [2]]
    assert contents(build(tmp_path, nodes.to_csv(), **keys))[:3] == expected
    with pytest.raises(InputError, match="set id: 0"):
        build(tmp_path, nodes.assign(user=["v", "u"]).to_csv(), **keys)
    assert contents(build(tmp_path, nodes.assign(user=["v", "u"]).to_csv(), id=0, **keys))[:3] == expected


def test_json_with_lists_nulls_and_keys_that_come_late(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 1)
    records = [{"id": 2**70, "x": [1, 2], "t": []}, {"id": " a", "x": [0.5, None], "t": ["p"], "a/~b": True}, {"id": 0}]
    expected = {
        "id": [str(2**70), "a", "0"],
        "x": [[1, 2], [0.5, None], None],
        "t": [[], ["p"], None],
        "a/~b": [None, "true", None],
    }
    assert read(tmp_path / "lines", {"0": "\n\n".join(map(json.dumps, records))}) == expected
    assert read(tmp_path / "array", {"0": json.dumps(records, indent=1)}) == expected
    parts = {f"{at}.json": json.dumps(each) for at, each in enumerate([[], *records])}
    assert read(tmp_path / "parts", parts) == expected


@pytest.mark.slow
def test_json_lines_as_nodes_edges_features_and_seeds(tmp_path):
    frames = {
        "nodes": FRAME.assign(kind=["a", "b", None], fold="train"),
        "edges": pd.DataFrame({"source": [101, 103], "target": [102, 101]}),
        "more": pd.DataFrame({"x": [[1, 2], [3, 4], [5, 6.5]], "id": [103, 102, 101]}),
    }

    def store(ending, save):
        nodes, edges, more = map(save, frames.values())
        return contents(
            build(tmp_path, nodes, edges, ["city", "age", {"path": f"more{ending}"}], {f"more{ending}": more})
        )

    as_json = partial(pd.DataFrame.to_json, orient="records", lines=True)
    assert (
        store(".json", as_json) == store(".jsonl", as_json) == store(".csv", partial(pd.DataFrame.to_csv, index=False))
    )
    assert read_ids(tmp_path / "more.jsonl", "id") == ["103", "102", "101"]


@pytest.mark.parametrize(
    "dialect",
    [
        {},
        {"quoting": csv.QUOTE_ALL, "delimiter": ";"},
        {"quoting": csv.QUOTE_ALL, "doublequote": False, "escapechar": "\\"},
    ],
)
def test_quoted_values_and_their_lines_wherever_a_block_ends(tmp_path, monkeypatch, dialect):
    monkeypatch.setattr(text, "BLOCK_BYTES", 40)
    choose, lines, out = random.Random(0).choices, [], io.StringIO()
    pieces = ["a", '"', ",", ";", ', "', " "] + ([] if "escapechar" in dialect else ["\n", "\n\n"])
    rows = [[f"<{''.join(choose(pieces, k=4))}>" for _ in range(2)] for _ in range(25)]
    (writer := csv.writer(out, **dialect)).writerow(["id", "note"])
    for at, row in enumerate(rows):
        out.write(["", "\n", " \n", "# a comment\n", ",,,\n"][at % 5])
        lines.append(out.getvalue().count("\n") + 1)
        writer.writerow(row)
    with reader(tmp_path, {"0": out.getvalue()}, comment="#") as table:
        assert list(table.rows.query([0, 1], "SELECT c0, c1 FROM part")) == list(map(tuple, rows))
        assert [int(table.place(row).split()[-1]) for row in (0, 7, 13, 24)] == [lines[row] for row in (0, 7, 13, 24)]


@pytest.mark.parametrize(
    ("content", "notes"),
    [
        ('id, note\n1, "a, b"\n2,   "c"\n3, ""\n', ["a, b", "c", None]),
        ('id,note\n1,"a \\"b\\", c"\n2,"5\\""\n3,x\\y\n', ['a "b", c', '5"', "x\\y"]),
        ('id,note\n1,"C:\\"\n2,"x\\""y"\n3,5"\n', ["C:\\", 'x\\"y', '5"']),
        ('id\tnote\n1\t{"a": "x\\"y"}\n', ['{"a": "x\\"y"}']),
        ('id,note\n1,"a \\"b\\""\n2,"C:\\"\n3,"x\\""y"\n4,5\\"\n', ['a "b"', "C:\\", 'x\\"y', '5\\"']),
        ('id, note\n1, "x\\"y"\n', ['x"y']),
        ('note,id\n "a, b",1\n"c" ,2\n', ["a, b", "c"]),
        ('id,note\n1,   "a, b"\n2,   "c\nd" \n', ["a, b", "c\nd"]),
        ('id,"two\nlines",note\n1,2,3\n', ["3"]),
    ],
)
def test_other_ways_to_quote(tmp_path, content, notes):
    assert read(tmp_path, {"0": content})["note"] == notes


@pytest.mark.parametrize("blank", ["", "\t", ",", "\\N, ", ";;"])
def test_a_blank_row_is_skipped_and_line_numbers_stay_right(tmp_path, blank):
    with reader(tmp_path, {"0": f'id,a\n1,"x\ny"\n{blank}\n2,\\N\n'}) as table:
        assert list(table.rows.query([0, 1], "FROM part")) == [(0, "1", "x\ny"), (1, "2", None)]
        assert table.place(1).endswith("0, line 5")


@pytest.mark.parametrize(
    "content",
    [
        "src,dst\n1,2\n",
        "FromNodeId ToNodeId\nann bob\n",
        "payer,payee\nu1,u2\nu2,u3\nu3,u1\n",
        "who,whom,amount\nann,bob,1\nbob,cy,NA\ncy,di,2.5\ndi,ann,3\n",
        "node_1,node_2\n1,2\n2,3\n3,1\n",
    ],
)
def test_a_header_is_not_read_as_a_row(tmp_path, content):
    with pytest.raises(InputError, match=r"line 1: .* is a header.* Set header: true"):
        read(tmp_path, {"0": content}, header=False)
    assert len(next(iter(read(tmp_path, {"0": content}, header=True).values()))) == content.count("\n") - 1
    with pytest.raises(InputError) as caught:
        build(tmp_path, edges=content)
    assert "header: false" not in str(caught.value)


@pytest.mark.parametrize(
    "first", ["root,1,1", "ann,bob,NA", "p0,p9,unknown", "head,tail,1", "ann,bob,?", "1,2,3", "root,p1,"]
)
def test_an_unusual_first_row_is_a_row(tmp_path, first):
    assert len(read(tmp_path, {"0": f"{first}\np1,p2,1\np2,p3,2\np3,p1,3\n"}, header=False)["0"]) == 4


def test_a_repeated_first_edge_is_not_taken_for_a_repeated_header(tmp_path):
    files = {"0": "# Directed graph\n# FromNodeId\tToNodeId\n1\t2\n2\t3\n1\t2\n"}
    assert read(tmp_path, files, comment="#") == {"1": ["2", "1"], "2": ["3", "2"]}
    assert read(tmp_path, files, comment="#", header=False) == {"0": ["1", "2", "1"], "1": ["2", "3", "2"]}


@pytest.mark.parametrize(
    ("files", "keys", "message"),
    [
        ({"0": JSON + b"\n[1]\n"}, {}, "0, line 5: not a whole JSON object"),
        ({"0.jsonl": b"// made today\n" + JSON}, {}, "line 1: not a whole JSON object"),
        ({"0.jsonl": b"// made today\n" + JSON + b"1"}, {"comment": "//"}, "line 5: not a whole JSON object"),
        ({"0": FRAME.to_json()}, {}, 'orient="records", lines=True'),
        ({"0": CSV, "1": "104,Rome,4\n"}, {"header": True}, "have no column in common"),
        ({"0": JSON[:-9]}, {}, "0, line 3: not a whole JSON object"),
        ({"0.json": '[{"id": 1}, {'}, {}, "is not a whole JSON array"),
        ({"0": JSON}, {"header": False}, "Remove header: false"),
        ({"0": JSON, "1": JSON.replace(b"city", b"town")}, {"named": ["id", "city"]}, "1 lacks the column 'city'"),
        ({"0": 'id,a\n"1\n\n",2\n\n3\n'}, {}, "line 6: 1 value, where the header has 2"),
        ({"0": 'id,a\n1,2\n3,"4\n5,6\n'}, {}, "line 3: a value starts with a quote"),
        ({"0": 'id,"a\n1,2\n'}, {}, "line 1: a value starts with a quote"),
        ({"0": 'id,a\n1,2\n3,"4\n'}, {}, "line 3: a value starts with a quote"),
        ({"0": lzma.compress(CSV)}, {}, "0 is compressed with xz"),
        ({"0": CSV + b"104,\xe9,1\n"}, {}, "line 5: not UTF-8 text"),
        ({"0": gzip.compress(b"")}, {}, "0 is empty"),
    ],
)
def test_bad_files_are_refused_with_the_location(tmp_path, files, keys, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(tmp_path, files, **keys)
