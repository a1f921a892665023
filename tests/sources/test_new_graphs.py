"""What `raygnn predict` reads: a graph for a trained model, and lists of ids."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest

from raygnn import InputError
from raygnn.graph.format.manifest import Targets
from raygnn.graph.format.schema import EdgeColumns, EdgeName, FeatureGroup
from raygnn.sources.listed_ids import read_ids
from raygnn.sources.stores.request import StoreRequest
from raygnn.sources.trained import TrainedGraph
from raygnn.spec.loading.loader import load_spec
from raygnn.spec.task import Task
from tests.support.graphs import StoreContents


@pytest.mark.parametrize("partitioner", ["mincut", "hash"])
def test_features_become_the_models_columns(tmp_path, partitioner):
    (tmp_path / "nodes.csv").write_text("id,Colour\na,red\nb,amber\nc,blue\n")
    (tmp_path / "edges.csv").write_text("source,target\na,b\nb,c\n")
    (tmp_path / "tuesday.json").write_text(json.dumps({"a": [0], "b": [1, 2], "c": []}))
    nodes = {"path": tmp_path / "nodes.csv", "features": ["Colour", {"path": tmp_path / "tuesday.json"}]}
    graph = load_spec({"graph": {"nodes": nodes, "edges": tmp_path / "edges.csv", "partitioner": partitioner}}).graph
    groups = [FeatureGroup("monday.json", 4), FeatureGroup("colour", 3, ["blue", "green", "red"])]
    trained = TrainedGraph(
        {"node": groups}, [(EdgeName("node", "to", "node"), EdgeColumns())], Targets(0, ["x", "y"], {})
    )
    store = StoreContents(
        StoreRequest(graph, Task(), trained=trained, learns=False).obtain(lambda _: 2, print).location
    )
    assert store.x().tolist() == [[1, 0, 0, 0, 0, 0, 1], [0, 1, 1, 0, 0, 0, 0], [0, 0, 0, 0, 1, 0, 0]]
    assert (store.manifest.node_types[0].features.groups, store.manifest.targets.size("other")) == (groups, 3)


@pytest.mark.parametrize(
    "content",
    [
        b"007\n12\n",
        b"\xef\xbb\xbfAccount\r\n007\r\n\r\n 12 \r\n",
        b'"id"\n"007"\n"12"\n',
        b"id;account\n1;007\n2;12\n",
        "007\n12".encode("utf-16"),
        gzip.compress(b"007\n12\n"),
        pd.DataFrame({"whatever": ["007", "12"]}).to_parquet(),
    ],
    ids=range(7),
)
def test_a_file_of_ids(tmp_path, content):
    (tmp_path / "ids").write_bytes(content)
    assert read_ids(str(tmp_path / "ids"), "account") == ["007", "12"]


def test_other_forms_of_id_lists_and_invalid_ones(tmp_path):
    np.save(tmp_path / "ids.npy", [3, 5])
    assert all(
        read_ids(given, "id") == ["3", "5"] for given in ("3, 5", [3, "5"], np.array([3, 5]), tmp_path / "ids.npy")
    )
    (tmp_path / "bad.npy").write_bytes(b"PK\x03\x04")
    for given, message in (
        ([], "no id is listed"),
        (3, "give a list"),
        ("lost.txt", "no file"),
        (tmp_path / "bad.npy", "not an array"),
    ):
        with pytest.raises(InputError, match=message):
            read_ids(given, "id")


@pytest.mark.parametrize("ids", [["a", "id", "c"], ["a", "my id", "c"]])
def test_an_id_in_a_list_is_not_taken_for_a_header(tmp_path, ids):
    (tmp_path / "ids").write_text("\n".join(ids))
    assert read_ids(tmp_path / "ids", "id") == ids
