import pytest
import torch
from torch_geometric.nn import Sequential

from raygnn.models.building import call_maker, load_saved
from raygnn.models.config import ModelConfig
from raygnn.models.weights import to_bytes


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
