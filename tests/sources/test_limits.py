"""Input past a limit gets a short refusal, and input just within it is read."""

import json
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch_geometric.data import Data, HeteroData

from raygnn import InputError
from raygnn.sources import limits
from raygnn.sources.tables.columns import values
from raygnn.sources.tables.files import text
from raygnn.spec.loading.loader import load_spec
from tests.sources.oversized import CASES
from tests.support.graphs import make_store
from tests.support.tables import EDGES, NODES, build, notes

RING = np.array([np.arange(30), (np.arange(30) + 1) % 30])
LONG = "z" * 100_000


@pytest.mark.slow
def test_each_oversized_input_is_refused_under_a_cap_on_memory_and_time(tmp_path):
    command = [sys.executable, "-m", "tests.sources.oversized", tmp_path]
    child = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    outcomes = dict(map(json.loads, child.stdout.splitlines()))
    wrong = {
        name: (status, message)
        for name, (status, message) in outcomes.items()
        if status != 2 or len(message) > 400 or not re.search(CASES[name][1], message)
    }
    assert wrong == {}
    assert list(outcomes) == list(CASES), child.stderr


def sparse(*shape):
    return torch.sparse_coo_tensor([[0], [0]], [1.0], shape, check_invariants=True)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"num_nodes": 2**50}, "the limit for 30 edges is 10,000,600 nodes"),
        ({"x": sparse(2**50, 4)}, "x has the shape .* limit is 10,000,620 rows or columns"),
        ({"x": sparse(30, 2**50)}, "x has the shape .* limit is 10,000,620 rows or columns"),
        ({"x": torch.ones(1, 1).expand(2**50, 1)}, "x has the shape .* limit is 10,000,620 rows or columns"),
        ({"y": sparse(10**7, 10**7)}, "y has the shape .* limit is 100,310,000 once it is dense"),
    ],
)
def test_a_pyg_object_may_not_declare_far_more_than_it_stores(tmp_path, given, message):
    typed = HeteroData({"user": given, ("user", "follows", "user"): {"edge_index": torch.tensor(RING)}})
    for data in (Data(edge_index=torch.tensor(RING), **given), typed):
        with pytest.raises(InputError, match=message):
            make_store(tmp_path, data=data, task="link_prediction")


def test_isolated_nodes_are_kept_up_to_the_limit_and_beyond_it_with_features(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "_SPARE_ROWS", 100)

    def nodes(largest, **more):
        edge_index = np.hstack([RING, [[0], [largest]]])
        return make_store(tmp_path, {"edge_index": edge_index, **more}, task="link_prediction").manifest.nodes

    assert nodes(719) == 100 + 20 * 31
    with pytest.raises(InputError, match="the limit for 31 edges is 720 nodes"):
        nodes(720)
    assert nodes(720, x=np.ones((1000, 1))) == 1000


def test_a_table_takes_the_ids_that_an_edge_index_may_not_have(tmp_path):
    pairs = np.hstack([RING, [[0], [2**32 - 1]]]).T
    np.savetxt(tmp_path / "edges.csv", [*pairs, [0, 2**62]], "%d", ",", header="source,target", comments="")
    pairs.astype("<u4").tofile(tmp_path / "edges.bin")
    assert make_store(tmp_path, edges=tmp_path / "edges.csv", task="link_prediction").manifest.nodes == 32
    binary = {"path": tmp_path / "edges.bin", "format": "uint32"}
    assert make_store(tmp_path, edges=binary, task="link_prediction").manifest.nodes == 31


@pytest.mark.parametrize("huge", [np.float64(1e300), np.uint64(2**63)])
def test_a_class_too_large_for_an_integer_is_refused(tmp_path, huge):
    with pytest.raises(InputError, match=r"must be below 2\*\*63"):
        make_store(tmp_path, {"edge_index": RING[:, :20], "y": np.array([0, huge] * 15, huge.dtype)})


def test_a_row_of_just_the_limit_is_read_wherever_a_block_ends(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "LONGEST_ROW", 40)
    for block in (7, 30):
        monkeypatch.setattr(text, "BLOCK_BYTES", block)
        assert build(tmp_path, edges=EDGES + "7," + "d".rjust(37) + "\n").manifest.edges == 5
        with pytest.raises(InputError, match=r"edges.csv, line 6: a row is longer"):
            build(tmp_path, edges=EDGES + "7," + "d".rjust(38) + "\n")


def test_a_list_of_too_many_features_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(values, "MOST_WIDTH", 2)
    with pytest.raises(InputError, match="column 'age' has a list of 3 values, and the limit is 2"):
        build(tmp_path, nodes=NODES.replace("1.5", "[1 2 3]"))


@pytest.mark.parametrize(
    "given",
    [
        {"edges": f"{EDGES}7,{LONG}\n"},
        {"edges": f"source,{LONG}\n7,7\n"},
        {"nodes": f"{NODES}{LONG},1,cat,\n{LONG},2,cat,\n"},
        {"nodes": f"{NODES}e,1,cat,{LONG}\n"},
        {"nodes": f"{NODES}e,1,[{LONG},\n", "label_separator": "|"},
        {"nodes": NODES.replace("age", LONG) + "e,many,cat,\n", "features": ["1..1"], "header": True},
        {"features": [{"path": "x.json"}], "files": {"x.json": json.dumps({LONG: LONG})}},
        {"features": [{"path": "x.json"}], "files": {"x.json": f'{{"{LONG}": [1], "{LONG}": [1]}}'}},
    ],
)
def test_a_message_shows_only_the_start_of_a_long_value(tmp_path, given):
    with pytest.raises(InputError, match=r"zzz\.\.\.") as caught:
        build(tmp_path, **given)
    assert "z" * 100 not in str(caught.value)


def test_a_note_shows_only_the_start_of_a_long_value(tmp_path):
    told = notes(
        build(
            tmp_path,
            nodes=NODES + f"{LONG},1,cat,\n" * 2,
            edges=f"{EDGES}7,y{LONG}\n",
            edge_keys={"unknown_ids": "drop"},
        )
    )
    assert told.count("zzz...") == 2 and "z" * 100 not in told


def test_a_large_job_is_within_the_limits():
    graph = {"synthetic": {"nodes": 111_000_000, "degree": 30, "features": 768, "classes": 172}, "partitions": 4096}
    resources = {"trainers": 4096, "samplers": 256, "prefetch": 4096, "step_timeout_s": 1e9}
    assert load_spec({"graph": graph, "training": {"shards": 4096}, "resources": resources}).training.shards == 4096
