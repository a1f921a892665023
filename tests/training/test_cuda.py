"""These need a GPU and no Ray: `pytest -m gpu tests/training/test_cuda.py`."""

import math
import time

import numpy as np
import pytest
import torch

from raygnn.learning.dropout import dropout_mask
from raygnn.spec.errors import Fault
from raygnn.training.devices import Staging
from raygnn.training.group import Group, MeetingPoint
from raygnn.training.messages import Rendezvous
from tests.support.graphs import make_store, untidy_graph
from tests.support.ranks import gpus, take_device

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]
TRAINING = {"epochs": 10, "batch_size": 13, "num_neighbors": [3, 2], "shards": 3}


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize("model", ["sage", "gcn", "gat", "gin"])
def test_steps_equal_those_on_the_cpu(ranks, tmp_path, model, sparse):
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


def test_two_trainers_over_nccl_equal_one(ranks, tmp_path):
    store = make_store(tmp_path, untidy_graph(), 2)
    one = ranks.train(store, devices=["cuda:0"], training=TRAINING)
    two = ranks.train(store, 2, devices=gpus(2), training=TRAINING)
    np.testing.assert_allclose(one.losses, two.losses, atol=1e-4)


def outlast_a_silent_peer(place, rank, device):
    """After one sum, rank 1 stays out of the next. Then both meet again."""
    device, give_up_at = take_device(device), [math.inf]

    def check():
        if time.monotonic() > give_up_at[0]:
            raise Fault("no longer wanted")

    def joined(generation):
        group = Group(Rendezvous(place, generation, 2, 60), rank, "127.0.0.1", device, 60, check)
        value = torch.tensor([rank + 1.0], device=device)
        group.start_sum(value)()
        return group, value

    group, value = joined(1)
    if rank == 0:
        give_up_at[0] = time.monotonic() + 1
        with pytest.raises(Fault, match="no longer wanted"):
            group.start_sum(value)()
        give_up_at[0] = math.inf
    else:
        time.sleep(3)
    group.leave()
    group, value = joined(2)
    group.leave()
    return value.item()


def test_an_all_reduce_is_aborted_and_the_group_forms_again(ranks):
    meeting = MeetingPoint("127.0.0.1", one_node=True)
    assert ranks.together(outlast_a_silent_peer, [(meeting.place, *each) for each in enumerate(gpus(2))]) == [3, 3]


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
