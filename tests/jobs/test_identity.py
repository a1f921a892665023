"""Which jobs count as the same, and what state they may take over."""

import json
import sys
from typing import Literal

import numpy as np
import pytest
import torch

import raygnn
from raygnn import InputError
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.partition import mincut
from raygnn.sources.stores import request as stores
from raygnn.spec.defaults import settings
from raygnn.spec.job import Training
from raygnn.storage import fingerprints
from raygnn.storage.inputs.files import InputFile
from tests.support.graphs import save_arrays, untidy_graph
from tests.support.places import remote, server  # noqa: F401

CELL = """
def act(x):
    return FORMULA

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = torch.nn.Linear(6, 3)

    def forward(self, x, edge_index):
        return act(self.linear(x))
"""


@pytest.fixture
def job(job):
    job["training"]["epochs"] = 1
    return job


def test_auto_stands_for_one_setting_and_not_for_any(tmp_path, capsys):
    edges = "".join(f"{i},{(7 * i + 1) % 30},{i}\n" for i in range(30))
    (tmp_path / "edges.csv").write_text(f"source,target,when\n{edges}")
    job = {"graph": {"edges": {"path": tmp_path / "edges.csv", "time": "when"}}, "task": "link_prediction"}
    job |= {"training": {"epochs": 1}, "resources": {"executor": "local"}}
    raygnn.train(job, training={"sampling": "recent", "shards": 3}, output=tmp_path / "recent")
    with pytest.raises(InputError, match=r"sampling \(was recent, now auto\), training.shards \(was 3, now auto\)"):
        raygnn.train(job, output=tmp_path / "recent")
    raygnn.train(job, output=tmp_path / "auto")
    raygnn.train(job, training={"sampling": "uniform", "shards": 1}, output=tmp_path / "auto")
    assert "has already finished" in capsys.readouterr().out


def test_a_later_key_counts_only_where_it_changes_what_raygnn_did(monkeypatch):
    class Later(Training):
        clip: float | None = None
        scale: Literal["none", "standard"] = "standard"

    monkeypatch.setitem(settings._FIRST_RELEASE, Later, settings._FIRST_RELEASE[Training])
    monkeypatch.setitem(settings.BEHAVED_AS, (Later, "scale"), "none")
    before = settings.settings_of(Training(shard_by="partition", hub_degree=-1, stored_sum=False))
    assert settings.settings_of(Later(scale="none")) == before
    assert settings.settings_of(Later(clip=1)) == before | {"clip": 1, "scale": "standard"}


def test_a_mended_builder_gives_new_jobs_a_new_store_and_leaves_a_run_its_own(job, tmp_path, monkeypatch):
    first = raygnn.train(job).result["graph"]["store"]
    monkeypatch.setattr(stores, "BUILDER", stores.BUILDER + 1)
    assert raygnn.train(job, output=tmp_path / "other").result["graph"]["store"] != first
    longer = raygnn.train(job, training={"epochs": 2})
    assert (longer.result["graph"]["store"], len(longer.result["epochs"])) == (first, 2)


def test_learned_embeddings_are_not_restored_into_other_partitions(job, tmp_path, monkeypatch):
    arrays = {name: values for name, values in untidy_graph().items() if name != "x"}
    job["graph"] = {"arrays": save_arrays(tmp_path / "bare", arrays), "partitions": 2, "cache_dir": tmp_path / "first"}
    odd = np.arange(90, dtype=np.int16) % 2
    monkeypatch.setattr(mincut, "by_mincut", lambda *_, keep: [StoredArray.of(odd)])
    run = raygnn.train(job)
    result = run.result | {"status": "interrupted"}
    (run.path / "result.json").write_text(json.dumps(result))
    monkeypatch.setattr(mincut, "by_mincut", lambda *_, keep: [StoredArray.of(np.sort(odd))])  # as many in each
    job["graph"]["cache_dir"], job["training"]["epochs"] = tmp_path / "second", 2
    with pytest.raises(InputError, match="has the nodes in other partitions"):
        raygnn.train(job)
    assert json.loads((run.path / "result.json").read_text()) == result
    afresh = raygnn.train(job, overwrite=True)
    assert '"resumed"' not in (afresh.path / "events.jsonl").read_text() and len(afresh.result["epochs"]) == 2


def test_a_module_of_constants_is_part_of_a_job(job, tmp_path, monkeypatch):
    (tmp_path / "identity_sizes.py").write_text("SLOPE = 0.1\n")
    (tmp_path / "identity_net.py").write_text(
        "from torch_geometric.nn import GAT\nfrom identity_sizes import SLOPE\n"
        "def make(in_channels, out_channels):\n    return GAT(in_channels, 4, 2, out_channels, negative_slope=SLOPE)\n"
    )
    monkeypatch.chdir(tmp_path)
    raygnn.train(job, model="identity_net:make")
    (tmp_path / "identity_sizes.py").write_text("SLOPE = 0.9\n")
    with pytest.raises(InputError, match="the model's source files"):
        raygnn.train(job, model="identity_net:make")


def test_a_released_run_on_a_buckets_files_is_still_the_same_job(tmp_path, monkeypatch, remote, capsys):  # noqa: F811
    remote.write("edges.csv", ("source,target\n" + "".join(f"{i},{(7 * i + 1) % 30}\n" for i in range(30))).encode())
    job = {"graph": {"edges": f"{remote}/edges.csv"}, "task": "link_prediction", "training": {"epochs": 1}}
    job |= {"resources": {"executor": "local"}, "output": tmp_path / "run"}
    with monkeypatch.context() as patch:  # as the release had it
        patch.setattr(InputFile, "fingerprint", lambda f: fingerprints.of_value([str(f), f.size, f.changed_ns]))
        with_later_keys = stores.StoreRequest._fingerprint
        patch.setattr(stores.StoreRequest, "_fingerprint", lambda self, of_file, *_: with_later_keys(self, of_file))
        raygnn.train(job)
    raygnn.train(job)
    assert "has already finished" in capsys.readouterr().out


def test_a_notebooks_helper_function_is_part_of_a_job(job):
    def net(formula):
        cell = {"__name__": "__main__", "torch": torch}
        exec(CELL.replace("FORMULA", formula), cell)
        torch.manual_seed(0)
        return cell["Net"]()

    raygnn.train(job, model=net("x.relu()"))
    raygnn.train(job, model=net("x.relu()"), training={"epochs": 2})
    with pytest.raises(InputError, match="the model's functions"):
        raygnn.train(job, model=net("x.sigmoid()"), training={"epochs": 3})


def test_a_module_that_the_arguments_name_is_saved_and_checked(job, tmp_path, monkeypatch):
    (tmp_path / "named_act.py").write_text("def act(x):\n    return x.relu()\n")
    (tmp_path / "naming_net.py").write_text(
        "import importlib\nfrom torch_geometric.nn import GCN\ndef make(in_channels, out_channels, act):\n"
        "    return GCN(in_channels, 4, 2, out_channels, act=importlib.import_module(act).act)\n"
    )
    monkeypatch.chdir(tmp_path)
    run = raygnn.train(job, model={"import": "naming_net:make", "args": {"act": "named_act"}})
    (tmp_path / "named_act.py").write_text("def act(x):\n    return -x.sigmoid()\n")
    monkeypatch.delitem(sys.modules, "named_act")
    with pytest.raises(InputError, match=r"named_act\.py"):
        raygnn.predict(run.path, output=tmp_path / "scores")
    scores = raygnn.predict(run.path, output=tmp_path / "scores", trust_code=True)
    assert scores.to_arrow()["prediction"] == run.predictions.to_arrow()["prediction"]
