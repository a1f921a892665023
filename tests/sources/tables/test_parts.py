"""Tables that tasks read in many parts give what they give in one."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
from scipy.sparse import csr_array

from raygnn import InputError
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.runner import ThreadRunner
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.dataflow.tasks import Block, chunks_of
from raygnn.graph.format import chunks
from raygnn.graph.format.build_config import BuildConfig
from raygnn.sources.tables.columns import labels as label_columns
from raygnn.sources.tables.graph import Tables
from raygnn.sources.tables.parts.index import TextIndex, hashes
from raygnn.spec.loading.loader import load_spec
from raygnn.storage.folders import LocalFolder
from raygnn.storage.locations import open_folder
from tests.support.steps import PicklingRunner, new_steps
from tests.support.tables import write

NODES, EDGES = 50, 120


def export(folder):
    """Write tables with a repeated node, an unknown id, and a decimal mark that only the last row shows."""
    random, ids = np.random.default_rng(0), np.array([f"user-{at}" for at in range(NODES)])
    order, ends = random.permutation(NODES), ids[random.integers(NODES, size=(2, EDGES))]
    ends[0, 77] = "nobody"
    nodes = pa.table({"id": ids, "size": random.random(NODES), "kind": random.choice(["a", "b", "c"], NODES)})
    pq.write_table(pa.concat_tables([nodes, nodes[3:4]]), folder / "nodes", row_group_size=7)
    pq.write_table(pa.table({"id": ids[order], "vector": random.random((NODES, 2)).tolist()}), folder / "more")
    edges = {"source": ends[0], "target": ends[1], "how": random.choice(["x", "y", "z"], EDGES)}
    edges |= {"label": random.integers(3, size=EDGES), "w": ["2"] * (EDGES - 1) + ["1,5"], "at": np.arange(EDGES)}
    pyarrow.csv.write_csv(pa.table(edges), folder / "edges")
    pyarrow.csv.write_csv(pa.table({"id": ids[order[:40]], "label": order[:40] % 3}), folder / "labels")
    pyarrow.csv.write_csv(pa.table({"id": ids[order[5:]], "set": ["train", "val", "test"] * 15}), folder / "splits")
    (folder / "ones.json").write_text(json.dumps({ids[at]: list(range(at % 4)) for at in order}))


def job(name, place):
    edges = {"path": f"{place}/edges", "unknown_ids": "drop", "weight": "w"}
    features = ["size", "kind", {"path": f"{place}/more"}, {"path": f"{place}/ones.json"}]
    nodes, split = {"path": f"{place}/nodes", "features": features}, {"table": f"{place}/splits", "column": "set"}
    if name == "nodes":
        return {"graph": {"nodes": nodes, "edges": edges}, "task": {"labels": f"{place}/labels"}}
    if name == "split":
        return {"graph": {"nodes": nodes | {"features": "size", "label": "kind"}, "edges": edges, "split": split}}
    return {"graph": {"edges": edges | {"relation": "how", "time": "at"}}, "task": "edge_classification"}


def contents(keys, steps):
    spec = load_spec(keys)
    with Tables(spec.graph, BuildConfig(spec.task, spec.graph.split)).open(steps) as graph:
        (nodes,), labels = graph.nodes, graph.labels
        return {
            "ids": [each for ids in chunks_of(nodes.ids) for each in ids.to_pylist()],
            "x": [row for chunk in nodes.features() for row in csr_array(chunk).toarray().tolist()],
            "edges": {
                (str(edges.name), key): np.concatenate([getattr(chunk, key) for chunk in edges.chunks()]).tolist()
                for edges in graph.edges
                for key, values in vars(next(edges.chunks())).items()
                if values is not None
            },
            "labels": [each and StoredArray.of(each).read().tolist() for each in (labels.y, labels.split)],
            "notes": graph.notes,
        }


@pytest.fixture
def small_parts(monkeypatch):
    return lambda: monkeypatch.setattr(chunks, "CHUNK_EDGES", 16)


@pytest.mark.parametrize("name", ["nodes", "split", "edges"])
def test_many_parts_give_the_same_graph_as_one(tmp_path, small_parts, name):
    export(tmp_path)
    whole = contents(job(name, tmp_path), new_steps(tmp_path))
    small_parts()
    assert contents(job(name, tmp_path), new_steps(tmp_path, PicklingRunner())) == whole
    assert any(1.5 in values for (_, key), values in whole["edges"].items() if key == "weight")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["nodes", "edges"])
def test_a_resumed_build_parses_no_file_again(tmp_path, small_parts, monkeypatch, name):
    export(tmp_path)
    small_parts()
    monkeypatch.setattr("raygnn.graph.dataflow.pieces.INLINE_BYTES", 200)
    (work := tmp_path / "work").mkdir()
    first = contents(job(name, tmp_path), Steps(ThreadRunner(), LocalFolder(work), tmp_path, print))
    monkeypatch.setattr("raygnn.sources.tables.files.staging._cut", lambda *_: pytest.fail("parsed again"))
    assert contents(job(name, tmp_path), Steps(ThreadRunner(), LocalFolder(work), tmp_path, print)) == first


@pytest.mark.slow
def test_tables_in_a_bucket_leave_nothing_on_the_drivers_disk(tmp_path, bucket, small_parts, monkeypatch):
    export(tmp_path)
    for file in tmp_path.iterdir():
        bucket.write(f"in/{file.name}", file.read_bytes())
    expected = contents(job("nodes", tmp_path), new_steps(tmp_path))
    small_parts()
    monkeypatch.setattr("raygnn.graph.dataflow.pieces.INLINE_BYTES", 200)
    monkeypatch.setattr(type(bucket), "fetched", lambda *_: pytest.fail("downloaded"))
    steps = Steps(PicklingRunner(), open_folder(f"{bucket}/work"), tmp_path / "absent", print)
    assert contents(job("nodes", f"{bucket}/in"), steps) | {"notes": []} == expected | {"notes": []}


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ("n3,a,7", r"line 43: the id 'n3' is there already with other values, at .*line 5 \(1 such id"),
        ("n99,a,?!", "line 43: size is '.!', which is not a number"),
        (",a,1", "line 43: id is empty"),
    ],
)
def test_an_error_in_a_later_part_names_its_line(tmp_path, small_parts, row, problem):
    rows = "".join(f"n{at},a,{at}\n" for at in (*range(40), 1))
    write(tmp_path, {"nodes": f"id,label,size\n{rows}{row}\n", "edges": "source,target\nn1,n2\n"})
    small_parts()
    graph = {"nodes": {"path": tmp_path / "nodes", "features": "size"}, "edges": tmp_path / "edges"}
    with pytest.raises(InputError, match=problem):
        contents({"graph": graph}, new_steps(tmp_path, PicklingRunner()))


def test_too_many_classes_are_counted_by_tasks(tmp_path, small_parts, monkeypatch):
    monkeypatch.setattr(label_columns, "_MOST_SPELLINGS", 10)
    monkeypatch.setattr("raygnn.sources.arrays.labels.MOST_CLASSES", 5)
    rows = "".join(f"{at},c{at % 70}\n" for at in range(100))
    write(tmp_path, {"nodes": f"id,label\n{rows}", "edges": "source,target\n1,2\n"})
    small_parts()
    with pytest.raises(InputError, match="has 70 classes"):
        contents({"graph": {"nodes": tmp_path / "nodes", "edges": tmp_path / "edges"}}, new_steps(tmp_path))


def test_the_index_tells_apart_texts_that_differ_in_one_byte_or_in_length(tmp_path, small_parts):
    texts = [
        *("\0" * size for size in range(26)),
        *(f"{'a' * at}b".ljust(size, "a") for size in range(1, 26) for at in range(size)),
    ]
    assert all(len(np.unique(half)) == len(texts) for half in hashes(pa.array(texts)).T)
    small_parts()
    known = pa.array(texts[::2])
    index = TextIndex.of(
        new_steps(tmp_path), [Block(lambda: [known[:9]], 9), Block(lambda: [known[9:]], len(known) - 9)]
    )
    assert index.find(pa.array([*texts, None])).tolist() == [
        *(-1 if at % 2 else at // 2 for at in range(len(texts))),
        -1,
    ]
    assert not index.may_repeat
