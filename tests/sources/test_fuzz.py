"""Damaged input of every format is either read, or refused with an `InputError`. No other exception escapes."""

import gzip
import io
import json
import random
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from deltalake import write_deltalake

import raygnn
from raygnn import InputError
from raygnn.sources.listed_ids import read_ids
from raygnn.sources.listed_pairs import read_pairs
from raygnn.spec.loading.loader import load_spec, parse_overrides
from raygnn.spec.tables import EdgeTable
from tests.support.graphs import make_store
from tests.support.table_rows import read
from tests.support.tables import build, write

TOKENS = [bytes([each]) for each in b"\0\t\n\r \"#$%&'*,-.09:;=[\\]e{|}\xff"]
TOKENS += [b"null", b"1e999", b"9" * 25, b"\\ud800"]
NODES = pd.DataFrame(
    {
        "id": [1, 2, 3],
        "age": [1.5, None, 3],
        "city": ['a "b", c', "d\ne", "é"],
        "at": ["2024-01-31", "2024-02-01T09:30:00", "2024-03-01"],
        "x": [[1, 2], [3, 4], [5, 6]],
        "kind": ["a", "b", "a"],
        "fold": ["train", "train", "test"],
    }
)
EDGES = "source,target\n1,2\n3,1\n"
JOB = b"""graph:
  nodes: {path: nodes.csv, features: [a..b, {column: c, scale: log}], unlabelled: [-1]}
  edges: ${EDGES:-edges.csv}
  split: {train: 0.6, val: 0.2, test: 0.2}
model: {name: gcn, hidden: 16}
training: {epochs: 2, lr: 1e-2}
resources: {trainers: {min: 1, max: 2}, memory_per_node: 1.5GB}
"""


def saved(save, *args, **keys):
    save(file := io.BytesIO(), *args, **keys)
    return file.getvalue()


def arrow_stream(file):
    with pa.ipc.new_stream(file, (table := pa.table(NODES)).schema) as writer:
        writer.write_table(table)


TABLES = {
    "csv": NODES.to_csv(index=False).encode(),
    "titled": b"Export\n\n" + NODES.to_csv(sep=";").encode(),
    "utf-16": NODES.to_csv(sep="\t", index=False).encode("utf-16"),
    "zstd": pa.compress(NODES.to_csv(index=False).encode(), "zstd", asbytes=True),
    "json lines": NODES.to_json(orient="records", lines=True).encode(),
    "json array": NODES.to_json(orient="records").encode(),
    "parquet": NODES.set_index(pd.RangeIndex(1, 4, name="id")).drop(columns="id").to_parquet(compression=None),
    "feather": saved(NODES.to_feather),
    "arrow stream": saved(arrow_stream),
}
ARRAYS = {"edge_index": np.array([[0, 1, 2], [1, 2, 0]]), "x": np.eye(3), "y": np.array([0, 1, 0])}
OGB = {"raw/edge": b"0,1\n1,2\n", "raw/node-feat": b"1,2\n3,4\n5,6\n", "raw/node-label": b"0\n1\n0\n"} | {
    f"split/a/{name}": b"%d\n" % at for at, name in enumerate(("train", "valid", "test"))
}


class Mutator(random.Random):
    """Changes a few bytes of a file, and now and then cuts it off."""

    def __call__(self, content):
        content = bytearray(content)
        for _ in range(self.choice([1, 1, 2, 4])):
            at, token = self.randrange(len(content) + 1), self.choice([*TOKENS, self.randbytes(1), b"", b""])
            content[at : at + self.choice([0, *[len(token)] * 4, 7])] = token
        return bytes(content[: self.randrange(len(content) + 1)] if self.random() < 0.05 else content)


class Intact(random.Random):
    def __call__(self, content):
        return content


def nodes(name):
    return lambda folder, mutate: build(folder, mutate(TABLES[name]), EDGES, ["age..x"], missing=0)


def headerless(folder, mutate):
    read(folder, {"edges": mutate(b"# from to\n1 2  3\n 4\t5 6\n7 8 9\n")}, header=False, comment="#")


def delta(folder, mutate):
    write_deltalake(folder, NODES, partition_by=["fold"])
    write(folder, {log: mutate(log.read_bytes()) for log in folder.glob("_delta_log/*.json")})
    read(folder)


def json_features(folder, mutate):
    files = {"x.json": mutate(json.dumps({1: [0, 3], 2: [], 3: [1]}).encode())}
    build(folder, TABLES["csv"], EDGES, [{"path": "x.json"}], files)


def seeds(folder, mutate):
    write(folder, {"a": mutate(b"id\n1\n2\n"), "b.npy": mutate(saved(np.save, np.arange(3)))})
    for name in ("a", "b.npy"):
        with suppress(InputError):
            read_ids(folder / name, "id")


def pairs(folder, mutate):
    write(folder, {"a": mutate(b"source,target,time\n1,2,2024-01-31\n2,3,2024-02-01\n")})
    targets = SimpleNamespace(edges=SimpleNamespace(relation_count=1), time="date")
    read_pairs(folder / "a", EdgeTable(path="edges.csv"), targets, print)


def job(folder, mutate):
    write(folder, {"job.yaml": mutate(JOB)})
    load_spec(folder / "job.yaml")


def overrides(folder, mutate):
    write(folder, {"job.yaml": JOB})
    words = mutate(b"resources.memory_per_node=2.5GiB graph.nodes.features.0=[a,b] model=gat seed=1")
    load_spec(folder / "job.yaml", parse_overrides(words.decode(errors="surrogateescape").split(" ")))


def npz(folder, mutate):
    write(folder, {"a.npz": mutate(saved(np.savez, **ARRAYS))})
    partition(folder, arrays=folder / "a.npz")


def npy(folder, mutate):
    files = {f"{name}.npy": saved(np.save, array) for name, array in ARRAYS.items()}
    write(folder / "arrays", files | {(name := mutate.choice(list(files))): mutate(files[name])})
    partition(folder, arrays=folder / "arrays")


def ogb(folder, mutate):
    files = OGB | {(name := mutate.choice(list(OGB))): mutate(OGB[name])}
    write(folder / "ogb", {f"{name}.csv.gz": gzip.compress(content) for name, content in files.items()})
    make_store(folder, ogb=folder / "ogb")


def partition(folder, **graph):
    raygnn.partition(graph=graph | {"partitions": 1, "split": {"train": 1}}, output=folder / "store")


READERS = {name: nodes(name) for name in TABLES} | {
    each.__name__: each for each in (headerless, delta, json_features, seeds, pairs, job, overrides, npz, npy, ogb)
}


@pytest.mark.parametrize("seeds", [range(1), pytest.param(range(1, 30), marks=pytest.mark.slow)], ids=["few", "more"])
@pytest.mark.parametrize("name", READERS)
def test_damaged_input_is_read_or_refused(tmp_path, name, seeds):
    READERS[name](tmp_path / "intact", Intact(0))
    for seed in seeds:
        with suppress(InputError):
            READERS[name](tmp_path / str(seed), Mutator(seed))
