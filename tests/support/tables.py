"""A small graph as tables."""

import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.graphs import make_store

NODES = 'id,age,kind,fold\n007,1.5,cat,train\n7,2,"dog, big",Valid\nb\'c,-3e2,cat,test\nd,0,,\n'
EDGES = "source,target\n007,7\n7,b'c\nd,d\n007,7\n"
NO_EDGES = "source,target\n"


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, pa.Table):
            pq.write_table(content, folder / name)
        else:
            (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def build(folder, nodes=NODES, edges=EDGES, features=("age",), files=None, split=None, edge_keys=None, **node_keys):
    write(folder, {"nodes.csv": nodes, "edges.csv": edges, **(files or {})})
    features = [{**each, "path": folder / each["path"]} if "path" in each else each for each in features]
    nodes = {"path": folder / "nodes.csv", "label": "kind", "features": features, "scale": "none", **node_keys}
    edges = {"path": folder / "edges.csv", **(edge_keys or {})}
    return make_store(folder, partitions=2, nodes=nodes, edges=edges, split=split or "fold")


def contents(store):
    splits = [store.split(name) for name in ("train", "val", "test", "other")]
    return store.user_ids(), store.edges(), store.x().tolist(), splits


def notes(store):
    return " ".join(store.manifest.notes)
