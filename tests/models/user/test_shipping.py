import subprocess
import sys
import textwrap

import pytest

from raygnn import InputError, RunError
from raygnn.jobs.job import read_job
from raygnn.models.dims import ModelDims
from tests.support import forks
from tests.support.models import Net

LAYER = """
from __future__ import annotations
import torch
from torch import Tensor
from torch_geometric.nn import MessagePassing
from torch_geometric.utils import softmax

class Layer(MessagePassing):
    def __init__(self):
        super().__init__(aggr="add")
        self.lin = torch.nn.Linear(2, 2)

    def forward(self, x, edge_index):
        alpha = self.edge_updater(edge_index, x=x)
        return self.propagate(edge_index, x=self.lin(x), alpha=alpha)

    def edge_update(self, x_j, index):
        return softmax(x_j.sum(1), index)

    def message(self, x_j: Tensor, alpha: Tensor) -> Tensor:
        return alpha[:, None] * x_j
"""


def user_model(tmp_path, monkeypatch, name, code, **model):
    (tmp_path / f"{name}.py").write_text(code)
    monkeypatch.chdir(tmp_path)
    return read_job({"graph": {"synthetic": {}}, "model": {"import": f"{name}:Net", **model}}, None, {}).user_model


@pytest.mark.slow
def test_models_work_in_a_process_that_does_not_have_their_code(tmp_path):
    """One is defined as in a notebook, with no file, and one is spread over the files of a package."""
    (tmp_path / "project/pack").mkdir(parents=True)
    (tmp_path / "project/pack/layer.py").write_text(LAYER)
    (tmp_path / "project/pack/net.py").write_text("from pack import layer\ndef make(): return layer.Layer()")
    send = LAYER + textwrap.dedent("""
        import pickle
        from raygnn.jobs.job import read_job
        job = {"graph": {"synthetic": {}}}
        import pack.net
        models = [Layer(), {"import": "pack.net:make"}, pack.net.make()]
        from torch_geometric.nn import Sequential
        models += [Sequential("x, e", [(make(), "x, e -> x"), torch.nn.ReLU()]) for make in (Layer, pack.net.make)]
        from raygnn.models.dims import ModelDims
        dims = ModelDims(["node"], [2], [0], [("node", "to", "node")], [0], [False], [0], 2)
        configs = [read_job(job, None, {"model": model}).user_model.model_config(dims) for model in models]
        pickle.dump(configs, open("../configs", "wb"))
    """)
    receive = textwrap.dedent("""
        import pickle, torch
        from raygnn.models.building import build_module
        for config in pickle.load(open("configs", "rb")):
            print(list(build_module(config)(torch.ones(3, 2), torch.tensor([[0, 1], [1, 2]])).shape))
    """)
    subprocess.run([*forks.python(), "-c", send], cwd=tmp_path / "project", check=True)
    assert subprocess.check_output([*forks.python(), "-c", receive], cwd=tmp_path, text=True) == "[3, 2]\n" * 5


def test_a_change_in_a_helper_file_makes_another_model(tmp_path, monkeypatch):
    fingerprints = set()
    for width in (1, 22):
        (tmp_path / "helping.py").write_text(f"def width(): return {width}")
        for name in ("helping", "helped"):
            monkeypatch.delitem(sys.modules, name, raising=False)
        code = "from helping import width\ndef Net(): return width()"
        fingerprints.add(user_model(tmp_path, monkeypatch, "helped", code).fingerprint())
    assert len(fingerprints) == 2


def test_sizes_are_filled_in_only_where_they_are_wanted(tmp_path, monkeypatch):
    code = "def Net(in_channels, out_channels, depth): pass"
    model = user_model(tmp_path, monkeypatch, "sized", code, args={"depth": 2, "in_channels": -1})
    assert model.model_config(ModelDims(["node"], [10], [0], [("node", "to", "node")], [0], [False], [0], 3)).args == {
        "in_channels": -1,
        "out_channels": 3,
        "depth": 2,
    }


@pytest.mark.parametrize(
    ("name", "code", "message"),
    [
        ("misnamed", "class Nett: pass", "misnamed has no 'Net'. Did you mean 'Nett'"),
        ("needy", "def Net(depth): pass", "model.args: missing a required argument: 'depth'"),
        ("plain", "Net = 3", "is a int. Name a class"),
    ],
)
def test_a_bad_import_is_refused(tmp_path, monkeypatch, name, code, message):
    with pytest.raises(InputError, match=message):
        user_model(tmp_path, monkeypatch, name, code)


def test_a_missing_module_is_told_from_one_that_fails(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="there is no module 'nowhere'"):
        read_job({"graph": {"synthetic": {}}, "model": "nowhere:Net"}, None, {}).user_model  # noqa: B018
    with pytest.raises(RunError, match=r"(?s)failing.py\", line 1.*No module named 'absent'"):
        user_model(tmp_path, monkeypatch, "failing", "import absent")


def test_a_module_object_is_known_by_its_weights_and_sets_the_hops():
    module = Net(3)
    first, again, other = (read_job({"graph": {"synthetic": {}}}, None, {"model": m}) for m in (module, module, Net(3)))
    assert first.user_model.fingerprint() == again.user_model.fingerprint() != other.user_model.fingerprint()
    assert first.user_model.code_fingerprint() == other.user_model.code_fingerprint()
    assert first.spec.num_layers == 2
