"""Inputs past the limits. Run as a program, this tries each under a cap on memory and time, and prints the outcomes.

Usage: python -m tests.sources.oversized FOLDER
"""

import gzip
import io
import json
import os
import resource
import sys
import tempfile
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

import raygnn
from raygnn.cli import app
from raygnn.sources.listed_ids import read_ids
from raygnn.spec.units import GB, MB

MEMORY, CPU_S = 3 * GB, 300
EDGES, NODES = "source,target\n0,1\n1,2\n", "id,label\n0,a\n1,b\n2,a\n"
BILLION, ROW_LIMIT = 10**9, "a row is longer than the limit of 64MB"
WIDE = "has 100,000 columns, and the limit is 65,536"


def write(name, start, filler="", megabytes=200, end="\n"):
    """A gzip file is written as several members, so that the filler is compressed only once."""
    pack = gzip.compress if name.endswith(".gz") else bytes
    block = filler.encode() * (MB // len(filler)) if filler else b""
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    with Path(name).open("wb") as file:
        file.writelines([pack(start.encode() + block), *[pack(block)] * (megabytes - 1), pack(end.encode())])
    return name


def command(*words):
    app(list(words), prog_name="raygnn")


def partition(**graph):
    Path("job.yaml").write_text(yaml.safe_dump({"graph": graph | {"partitions": 1}, "task": "link_prediction"}))
    command("partition", "job.yaml", "--output=store")


def edges(name, *content, **keys):
    partition(edges=write(name, *content, **keys))


def node_id(largest):
    np.savez("graph.npz", edge_index=np.array([[0, 1, 2], [1, 2, largest]]))
    partition(arrays="graph.npz")


def empty_labels():
    np.savez("graph.npz", edge_index=np.array([[0, 1, 2], [1, 2, 0]]), y=np.empty((BILLION, 0)))
    partition(arrays="graph.npz")


def impossible_shape():
    with Path("edge_index.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<i8", "fortran_order": False, "shape": (2, 2**70)})
    partition(arrays=".")


def ogb(name, *content, **keys):
    write("ogb/raw/edge.csv.gz", "0,1\n1,2\n2,0")
    write(f"ogb/raw/{name}.csv.gz", *content, **keys)
    partition(ogb="ogb")


def json_features(*content, **keys):
    features = {"path": write("x.json.gz", *content, **keys), "encoding": "indices"}
    partition(edges=write("edges.csv", EDGES), nodes={"features": features})


def wide_csv(name="{}"):
    return write("wide.csv", ",".join(map(name.format, range(100_000))) + "\n" + "1," * 99_999 + "1")


def wide_parquet():
    empty = pa.Table.from_arrays([pa.array([], pa.int8())] * 100_000, list(map(str, range(100_000))))
    pq.ParquetWriter("wide.parquet", empty.schema, store_schema=False).close()
    partition(edges="wide.parquet")


def wide_frame():
    graph = {"edges": pd.DataFrame(np.zeros((2, 100_000), np.int8)), "partitions": 1}
    raygnn.partition(graph=graph, task="link_prediction", output="store")


def long_parquet_value():
    pq.write_table(pa.table({"source": ["a", "b" * (65 * MB)], "target": ["b", "a"]}), "edges.parquet")
    partition(edges="edges.parquet")


def plan(*words):
    command("plan", "--dimensions=nodes=1M,edges=10M,features=100", "--cluster=memory=64GB", "seed=0", *words)


KEYS = {
    "training.shards": "4,096",
    "resources.trainers": "4,096",
    "resources.trainers.max": "4,096",
    "resources.samplers": "256",
    "resources.prefetch": "4,096",
    "graph.partitions": "4,096",
    "model.hidden": "65,536",
    "model.bases": "4,096",
    "graph.synthetic.nodes": "500,000,000",
    "graph.synthetic.degree": "100,000",
    "graph.synthetic.features": "100,000",
    "graph.synthetic.classes": "100,000",
    "graph.synthetic.communities": "10,000,000",
}
CASES = {
    "node id 10^9": (partial(node_id, BILLION), "graph.npz: edge_index names node 1,000,000,000.* 10,000,060 nodes"),
    "node id 2^62": (partial(node_id, 2**62), "graph.npz: edge_index names node .* 10,000,060 nodes"),
    "labels without columns": (empty_labels, "graph.npz: y has the shape"),
    "OGB id": (partial(ogb, "edge", f"0,1\n1,2\n2,{BILLION}"), "ogb: edge_index names node .* 10,000,060 nodes"),
    "OGB count": (partial(ogb, "num-node-list", str(BILLION)), "ogb says that it has .* 10,000,060 nodes"),
    "OGB list": (partial(ogb, "num-node-list", "3\n", "3\n"), "num-node-list.csv.gz .* limit of 1MB"),
    "OGB row": (partial(ogb, "edge", "0,1\n1,", "1"), "edge.csv.gz .* 8MB at most"),
    "OGB columns": (partial(ogb, "node-feat", "1," * 99_999 + "1"), f"node-feat.csv.gz {WIDE}"),
    "array's shape": (impossible_shape, "edge_index.npy is cut short"),
    "value": (partial(edges, "e.csv", EDGES + "2,", "a"), f"e.csv, line 4: {ROW_LIMIT}"),
    "packed value": (partial(edges, "e.csv.gz", EDGES + '2,"', "a", 4000, '"\n'), f"e.csv.gz, line 4: {ROW_LIMIT}"),
    "value of many lines": (partial(edges, "e.csv.gz", EDGES + '2,"', "a" * 1023 + "\n", end='"\n'), "limit of 64MB"),
    "header": (partial(edges, "e.csv", "source,target,", "a", end="\n0,1,2\n"), "e.csv, line 1: .* limit of 1MB"),
    "Parquet value": (long_parquet_value, f"edges.parquet, row 2: {ROW_LIMIT}"),
    "JSON id": (partial(json_features, '{"0": [1], "', "a", end='": [1]}'), f"x.json.gz, near entry 1: {ROW_LIMIT}"),
    "JSON index": (partial(json_features, '{"0": [1e300], "1": [], "2": []}'), r"index 1e\+300.* 10,000,000"),
    "seeds": (lambda: read_ids(write("ids.txt.gz", "0,", "1,"), "id"), "ids.txt.gz, line 1: .* limit of 1MB"),
    "columns": (lambda: partition(edges=wide_csv()), f"wide.csv {WIDE}"),
    "columns with long names": (lambda: partition(edges=wide_csv("feature_{}")), "wide.csv.* 1MB.* 65,536 columns"),
    "columns for init": (lambda: command("init", f"--edges={wide_csv()}"), f"wide.csv {WIDE}"),
    "Parquet columns": (wide_parquet, f"wide.parquet {WIDE}"),
    "DataFrame columns": (wide_frame, f"graph.edges.path: a DataFrame in memory {WIDE}"),
    **{key: (partial(plan, f"{key}={BILLION}"), rf"{key}\S*: may be {most} at most") for key, most in KEYS.items()},
    "own layers": (partial(plan, f"model={{import: 'a:b', args: {{num_layers: {BILLION}}}}}"), "num_layers: .* 1,024"),
    "synthetic edges": (partial(plan, "graph.synthetic={nodes: 100000000, degree: 10000}"), "nodes times degree"),
    "timeout": (partial(plan, "resources.step_timeout_s=1e300"), "step_timeout_s: may be 1,000,000,000 at most"),
    "size": (partial(plan, f"resources.memory_per_node={'9' * 400}GB"), "memory_per_node: .* 32 characters"),
    "cluster's nodes": (partial(plan, "--cluster=memory=8GB,count=10000"), "10,001 nodes, and the limit is 10,000"),
    "cluster's CPUs": (partial(plan, "--cluster=memory=8GB,cpus=1e300"), "cpus: may be 4,096 at most"),
    "cluster's GPUs": (partial(plan, "--cluster=memory=8GB,count=1000,gpus=64"), "64,000 GPUs.* limit is 4,096"),
}


def outcome(case):
    """Return the exit status, and what was printed."""
    with redirect_stdout(io.StringIO()) as printed, redirect_stderr(printed):
        try:
            case()
        except SystemExit as end:
            return end.code, printed.getvalue()
        except Exception as error:
            return 2 if isinstance(error, raygnn.InputError) else 1, f"{type(error).__name__}: {error}"
    return 0, printed.getvalue()


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_S, CPU_S))
    resource.setrlimit(resource.RLIMIT_FSIZE, (GB, GB))
    for name, (case, _) in CASES.items():
        with tempfile.TemporaryDirectory(dir=sys.argv[1]) as folder:
            os.chdir(folder)
            status, message = outcome(case)
        print(json.dumps([name, [status, message.replace(folder, "")[:2000]]]), flush=True)
