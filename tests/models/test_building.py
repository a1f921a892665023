import torch
from torch_geometric.nn import Sequential

from raygnn.models.building import call_maker
from raygnn.models.config import ModelConfig


def test_a_sequential_from_a_package_does_not_run_an_earlier_ones_forward(monkeypatch):
    monkeypatch.setattr(Sequential, "forward", Sequential.forward)

    def built_in_file(name, steps):
        return eval(compile("Sequential('x', steps)", name, "eval"), {"Sequential": Sequential, "steps": steps})

    built_in_file("typing.py", [(torch.neg, "x -> x")])
    later = built_in_file("not_importable.py", [(torch.neg, "x -> x"), (torch.exp, "x -> x")])
    assert call_maker(later, ModelConfig("net:later", None))(torch.zeros(1)) == 1
