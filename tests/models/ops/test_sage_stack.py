"""The fused GraphSAGE against the layer-by-layer one, whose gradients are autograd's."""

import pytest
import torch
from torch_geometric.nn import GraphSAGE

from raygnn.models.builtin.sage import SAGE
from raygnn.models.networks import HomogeneousNetwork
from raygnn.models.ops import sage_stack
from raygnn.sampling.schedule.steps import Schedule, Step
from raygnn.training.data.loading import Loader
from raygnn.training.data.staging import Staging
from tests.support.graphs import make_store, untidy_graph


@pytest.fixture
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.mark.parametrize("threads", [1, 3], indirect=True)
@pytest.mark.parametrize("bf16", [False, True])
@pytest.mark.parametrize(("fan_outs", "dropout"), [([4], 0), ([3, 0], 0.5), ([3, 2, -1], 0), ([2, 2, 2, 2], 0.3)])
def test_outputs_and_gradients_are_autograds(tmp_path, monkeypatch, fan_outs, dropout, bf16, threads):
    monkeypatch.setattr(sage_stack, "_CHUNK_ROWS", 7)
    store = make_store(tmp_path, untidy_graph(), 2)
    shard = store.sampler(Schedule(0, 1, 20, 1, {"train": 41}, fan_outs, fan_outs)).shard(Step("train", 0, 0), 0)
    batch = Loader(store.view(), 0, degrees=False).load(shard, 0, Staging(torch.device("cpu"))).batch
    torch.manual_seed(0)
    network, weights = (
        HomogeneousNetwork(SAGE, GraphSAGE(6, 8, len(fan_outs), 3, dropout=dropout), None),
        torch.randn(20, 3),
    )

    def results():
        out = network(batch)[0]
        with torch.no_grad():
            torch.testing.assert_close(out, network(batch)[0])
        return torch.cat(
            [each.flatten() for each in (out, *torch.autograd.grad(out, list(network.parameters()), weights))]
        )

    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        fused = results()
    monkeypatch.setattr(type(SAGE), "fused_forward", lambda *_: None)
    error = (fused - results()).norm() / fused.norm()
    assert 1e-4 < error < 0.1 if bf16 else error < 1e-6
