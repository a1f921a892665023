import subprocess
from functools import partial

import pytest
import torch
from torch_geometric.nn import Sequential

from raygnn.models.building import call_maker, load_saved
from raygnn.models.config import ModelConfig
from raygnn.models.weights import to_bytes
from tests.support import forks


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_sequential_from_a_package_does_not_run_an_earlier_ones_forward(monkeypatch, tmp_path, is_saved):
    monkeypatch.setattr(Sequential, "forward", Sequential.forward)

    def built_in_file(name, steps):
        return eval(compile("Sequential('x', steps)", name, "eval"), {"Sequential": Sequential, "steps": steps})

    built_in_file("typing.py", [(torch.neg, "x -> x")])
    later = built_in_file("not_importable.py", [(torch.neg, "x -> x"), (torch.exp, "x -> x")])
    config, file = ModelConfig("net:later", None), tmp_path / "model.safetensors"
    file.write_bytes(to_bytes({}))
    module = load_saved(file, later, config) if is_saved else call_maker(later, config)
    assert module(torch.zeros(1)) == 1


SCRIPT = """
import pickle
import torch
from torch_geometric.nn import Sequential
from raygnn.models.building import call_maker
from raygnn.models.config import ModelConfig
from raygnn.models.user.shipping import UserModel

print("the script runs")
def net():
    return Sequential("x", [(torch.nn.Linear(1, 1), "x -> x")])
call_maker(net, ModelConfig("__main__:net", {}))
code = UserModel(net, "__main__", "__main__:net", {}, ()).pickled_code
with open("config", "wb") as file:
    pickle.dump(ModelConfig("__main__:net", {}, pickled_code=code), file)
"""
TRAINER = """
import pickle, sys
sys.path.insert(0, ".")
from raygnn.models.building import build_module
print(type(build_module(pickle.load(open("config", "rb")))).__name__)
"""


@pytest.mark.slow
def test_building_a_scripts_sequential_does_not_run_the_script_again(tmp_path):
    (tmp_path / "unguarded.py").write_text(SCRIPT)
    run = partial(subprocess.run, cwd=tmp_path, check=True, stdout=subprocess.PIPE, text=True)
    assert run([*forks.python(), "unguarded.py"]).stdout == "the script runs\n"
    assert run([*forks.python(), "-c", TRAINER]).stdout == "Sequential\n"
