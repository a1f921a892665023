"""These need a GPU and no Ray: `pytest -m gpu tests/training/test_cuda.py`."""

import math
import tempfile
import time

import numpy as np
import pytest
import torch

from raygnn.device_ops.graphs import capture
from raygnn.device_ops.selection import ops_for
from raygnn.models.ops.dropout import dropout_mask
from raygnn.planning.memory.footprint import CUDA_CONTEXT
from raygnn.runtime.node.gpus import visible_gpus
from raygnn.sampling.schedule.steps import Step, StepRange
from raygnn.spec.errors import CollectiveError, Fault
from raygnn.spec.units import GB, MB
from raygnn.telemetry.metering import Phase
from raygnn.training.data.staging import Staging
from raygnn.training.distributed.group import Group, RendezvousStore, _generations_store
from raygnn.training.loop.cuda_meter import CudaMeter
from raygnn.training.messages import Rendezvous
from raygnn.training.precision import full_float32, use_precision
from tests.support.graphs import StoreContents, make_store, untidy_graph
from tests.support.on_device import FAN_OUTS, REPLAYED, compare_captured_on_a_random_graph, compare_on_a_random_graph
from tests.support.passes import Conditions, assert_same, connected_trainer, train_whole, whole_setup
from tests.support.ranks import Ranks, gpus, take_device
from tests.training.loop import test_captured_network, test_ranking

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")]
TRAINING = {"epochs": 10, "batch_size": 13, "num_neighbors": [3, 2], "shards": 3}


@pytest.mark.parametrize("sparse", [False, True], ids=["dense", "sparse"])
@pytest.mark.parametrize("model", ["sage", "gcn", "gat", "gatv2", "gin"])
def test_steps_equal_those_on_the_cpu(ranks, tmp_path, model, sparse):
    store, keys = make_store(tmp_path, untidy_graph(sparse=sparse), 2), {"model": model, "training": TRAINING}
    on_cpu = ranks.train(store, **keys)
    for held in ("nothing", "all"):
        on_gpu = ranks.train(store, devices=["cuda:0"], held=[held], **keys)
        np.testing.assert_allclose(on_gpu.losses, on_cpu.losses, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("model", ["sage", "gcn", "gin", "gat"])
def test_a_second_run_ends_with_the_same_bits(ranks, tmp_path, model):
    """The graph is large enough that atomic adds would come in another order."""
    store = make_store(tmp_path, synthetic={"nodes": 5000, "features": 32, "degree": 20})
    keys = {"model": {"name": model, "dropout": 0.3}, "training": {"epochs": 3, "num_neighbors": [10, 10]}}
    one, other = (ranks.train(store, devices=["cuda:0"], held=["all"], **keys) for _ in range(2))
    torch.testing.assert_close(one.weights, other.weights, atol=0, rtol=0)


@pytest.mark.parametrize("seed", range(6))
def test_batches_from_triton_equal_the_hosts(tmp_path, seed):
    compare_on_a_random_graph(tmp_path, seed, FAN_OUTS, device := torch.device("cuda", 0))
    assert type(ops_for(device).unchecked).__name__ == "TritonOps"


@pytest.mark.parametrize("seed", range(6))
def test_batches_from_a_cuda_graph_equal_the_hosts(tmp_path, seed):
    compare_captured_on_a_random_graph(tmp_path, seed, torch.device("cuda", 0))


@pytest.mark.parametrize("model", REPLAYED)
def test_replayed_steps_equal_those_on_the_cpu(tmp_path, caplog, model):
    store = make_store(tmp_path, untidy_graph(), 2)
    expected, _ = test_captured_network.train(store, REPLAYED[model], captures=False)
    losses, replayed = test_captured_network.train(
        store, REPLAYED[model], captures=True, device=torch.device("cuda", 0)
    )
    assert sum(replayed) >= 1.5 * len(replayed), caplog.text
    np.testing.assert_allclose(losses, expected, rtol=1e-4)


def use_the_gpu_after_a_refused_capture():
    x = torch.ones(3, device="cuda")
    with pytest.raises(RuntimeError, match="captur"), Staging(x.device).loading():
        capture(lambda: x.sum().item())
    torch.cuda.manual_seed(1)
    torch.cuda.empty_cache()
    return torch.rand(3, device="cuda").shape == x.shape


def test_the_gpu_is_usable_after_cuda_has_refused_a_capture():
    with Ranks(1) as own:
        assert own.call(use_the_gpu_after_a_refused_capture)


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
    two = ranks.train(store, 2, devices=gpus(2), held=["all", "nothing"], training=TRAINING)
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
    rendezvous_store = RendezvousStore("127.0.0.1", one_node=True)
    assert ranks.together(outlast_a_silent_peer, [(rendezvous_store.place, *each) for each in enumerate(gpus(2))]) == [
        3,
        3,
    ]


def outlast_a_peer_that_never_initialises(place, rank, device):
    """Rank 1 arrives at the first rendezvous, and does not start NCCL. Then both meet again."""
    device, first = take_device(device), Rendezvous(place, 1, 2, 5)
    if rank == 0:
        with pytest.raises(CollectiveError):
            Group(first, rank, "127.0.0.1", device, 60, lambda: None)
    else:
        _generations_store(first, device).set("arrived/1", "1")
    joined = Group(Rendezvous(place, 2, 2, 60), rank, "127.0.0.1", device, 60, lambda: None, all_pairs=True)
    received = torch.zeros(3, device=device)
    joined.start_ring([torch.full((3,), rank + 1.0, device=device)], [received], 1)(1)
    joined.leave()
    return received.tolist()


def test_an_initialisation_that_lost_a_peer_does_not_hold_up_the_next(ranks):
    rendezvous_store = RendezvousStore("127.0.0.1", one_node=True)
    arguments = [(rendezvous_store.place, *each) for each in enumerate(gpus(2))]
    assert ranks.together(outlast_a_peer_that_never_initialises, arguments) == [[2] * 3, [1] * 3]


def test_nvml_reads_the_gpus_that_torch_sees():
    seen = visible_gpus()
    assert len(seen) == torch.cuda.device_count()
    assert seen[0].free == pytest.approx(torch.cuda.mem_get_info(0)[0], abs=2 * GB)


def test_tf32_rounds_products_but_not_the_scores_that_decide_a_rank():
    device, random = torch.device("cuda", 0), torch.Generator().manual_seed(0)
    rows = torch.randn(512, 256, generator=random).to(device)
    exact = (rows.double() @ rows.double().t()).float()
    with full_float32():
        is_tf32 = use_precision("tf32", device) == "tf32"
        assert bool((rows @ rows.t() - exact).abs().max() > 2e-3) == is_tf32
        near_ties = test_ranking.embeddings("near ties")
        found = test_ranking.found(near_ties, 1, device="cuda")
    assert all(map(np.array_equal, found, test_ranking.expected(near_ties)))


def test_copies_are_pinned_and_do_not_wait_for_the_compute_stream():
    staging = Staging(torch.device("cuda", 0))
    host = staging.matrix(0, 4096, 256).normal_()
    with staging.loading():
        staging.send(host)  # The first allocation on a stream may wait for the whole device.
    torch.cuda.synchronize()
    torch.cuda._sleep(4_000_000_000)
    with staging.loading():
        sent = staging.send(host)
    staging.finish()
    assert not torch.cuda.default_stream().query()
    assert host.is_pinned()
    assert torch.equal(sent.cpu(), host)


def test_dropout_masks_are_those_of_the_cpu():
    ids = torch.arange(1000) * 7919
    assert torch.equal(dropout_mask(ids.cuda(), 37, 0.3, 5).cpu(), dropout_mask(ids, 37, 0.3, 5))


@pytest.mark.parametrize("model", ["sage", "gcn", "gat", "gatv2", "gin", "tests.support.stacks:Residual"])
def test_whole_graph_training_equals_that_on_the_cpu(ranks, tmp_path, model):
    store = make_store(tmp_path, untidy_graph(sparse=model == "gcn"), 2)
    keys = {"model": model, "training": {"epochs": 5, "remote_neighbors": "communicate"}}
    on_cpu = train_whole(ranks, store, **keys)
    over_nccl = train_whole(ranks, store, 2, Conditions(slowness=None), gpus(2), **keys)
    assert_same(over_nccl, on_cpu)
    assert all(each["device_exchanges"] for each in over_nccl.usage)
    from_disk = Conditions(chunk_bytes=50_000, on_disk=True, device_room=0)
    assert_same(train_whole(ranks, store, 2, from_disk, gpus(2), **keys), on_cpu)


def within(path, setup, allowed):
    """Torch's allocator gives no more than `allowed` bytes, whatever the budget says."""
    with tempfile.TemporaryDirectory() as folder:
        trainer = connected_trainer(StoreContents(path), setup, Rendezvous("", 1, 1, 60), 0, "cuda:0", 64 * GB, folder)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        torch.cuda.set_per_process_memory_fraction(allowed / torch.cuda.mem_get_info()[1])
        try:
            trainer.begin(StepRange(range(1)))
            loss = trainer.learn(Step("train", 0, 0)).metric_states[0].mean_loss
            return loss, trainer.usage()["halvings"], torch.cuda.max_memory_reserved()
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)
            trainer.leave()


@pytest.mark.parametrize("model", ["sage", "gat"])
def test_a_gpu_keeps_to_its_budget_and_halves_chunks_that_it_cannot_hold(ranks, tmp_path, model):
    store = make_store(tmp_path, synthetic={"nodes": 150_000, "features": 512, "degree": 6})
    keys = {"model": {"name": model, "hidden": 512, "layers": 3}}
    free, budgeted = whole_setup(store, **keys), whole_setup(store, **keys, resources={"device_memory": "1150MB"})
    loss, halvings, peak = ranks.call(within, store.path, free, 64 * GB)
    assert halvings == 0 and peak > GB
    in_budget, squeezed = (
        ranks.call(within, store.path, budgeted, 64 * GB),
        ranks.call(within, store.path, free, 250 * MB),
    )
    assert in_budget[2] <= 1150 * MB - CUDA_CONTEXT and squeezed[1] > 0
    assert [in_budget[0], squeezed[0]] == pytest.approx([loss, loss], abs=1e-4)


def test_the_meter_gives_a_kernels_time_to_the_phase_that_queued_it():
    with CudaMeter("driver") as meter:
        with Phase("forward"):
            torch.cuda._sleep(10**9)
        with Phase("allreduce"):
            torch.cuda.synchronize()
    seconds = meter.take().seconds
    assert seconds["forward"] > 10 * seconds.get("allreduce", 0)
