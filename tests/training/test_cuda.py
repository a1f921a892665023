"""These need a GPU and no Ray: `pytest -m gpu tests/training/test_cuda.py`."""

import numpy as np
import pytest
import torch

from raygnn.learning.dropout import dropout_mask
from raygnn.training.devices import Staging
from tests.support.graphs import make_store, untidy_graph

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]
TRAINING = {"epochs": 10, "batch_size": 13, "num_neighbors": [3, 2], "shards": 3}


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize("model", ["sage", "gcn", "gat", "gin"])
def test_steps_over_nccl_equal_those_on_the_cpu(ranks, tmp_path, model, sparse):
    store, keys = make_store(tmp_path, untidy_graph(sparse=sparse), 2), {"model": model, "training": TRAINING}
    on_gpu, on_cpu = ranks.train(store, devices=["cuda:0"], **keys), ranks.train(store, **keys)
    np.testing.assert_allclose(on_gpu.losses, on_cpu.losses, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("model", ["sage", "gat", {"import": "tests.support.models:Net"}], ids=str)
def test_bf16_learns(ranks, tmp_path, model):
    training = {"epochs": 30, "precision": "bf16", "lr": 0.01}
    losses = ranks.train(
        make_store(tmp_path, untidy_graph()), devices=["cuda:0"], model=model, training=training
    ).losses
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="there are fewer than two CUDA devices")
def test_two_gpus_equal_one(ranks, tmp_path):
    store = make_store(tmp_path, untidy_graph(), 2)
    one = ranks.train(store, devices=["cuda:0"], training=TRAINING)
    two = ranks.train(store, 2, devices=["cuda:0", "cuda:1"], training=TRAINING)
    np.testing.assert_allclose(one.losses, two.losses, atol=1e-4)


def test_copies_are_pinned_and_do_not_wait_for_the_compute_stream():
    staging = Staging(torch.device("cuda", 0))
    host = staging.matrix(0, 4096, 256).normal_()
    with staging.copying():
        staging.send(host)  # The first allocation on a stream may wait for the whole device.
    torch.cuda.synchronize()
    torch.cuda._sleep(4_000_000_000)
    with staging.copying():
        sent = staging.send(host)
    assert not torch.cuda.default_stream().query()
    assert host.is_pinned()
    assert torch.equal(sent.cpu(), host)


def test_dropout_masks_are_those_of_the_cpu():
    ids = torch.arange(1000) * 7919
    assert torch.equal(dropout_mask(ids.cuda(), 37, 0.3, 5).cpu(), dropout_mask(ids, 37, 0.3, 5))
