"""A group on GPUs, with a stand-in for `ProcessGroupNCCL` whose ranks are threads. `test_cuda.py` has the real one."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from raygnn.spec.errors import CollectiveError, Fault
from raygnn.training.distributed import group, nccl
from raygnn.training.distributed.group import Group, RendezvousStore
from raygnn.training.messages import Rendezvous

GPU = torch.device("cuda", 1)


@pytest.fixture(autouse=True)
def environment(monkeypatch, tmp_path):
    monkeypatch.setattr(nccl, "_SYSTEM_CONF", tmp_path / "system.conf")
    with mock.patch.dict(os.environ, {"HOME": str(tmp_path)}, clear=True):
        yield


@pytest.fixture
def backends(monkeypatch):
    """The backends that were made, by rank. A collective completes once every rank has started it."""
    made, zeros = {}, torch.zeros

    class Backend:
        Options = SimpleNamespace
        silent, error = frozenset(), None

        def __init__(self, store, rank, size, options):
            self.rank, self.size, self.sent, self.aborted = rank, size, [], threading.Event()
            made[rank] = self

        def eager_connect_single_device(self, device):
            assert device == GPU and os.environ["TORCH_NCCL_USE_COMM_NONBLOCKING"] == "1"

        def allreduce(self, tensors):
            return self.alltoall([], [])

        def alltoall(self, incoming, outgoing):
            number = len(self.sent)
            if self.rank not in self.silent:
                self.sent.append(outgoing)

            def is_completed():
                return self.error or all(rank in made and len(made[rank].sent) > number for rank in range(self.size))

            def wait():
                if self.error:
                    raise RuntimeError(self.error)
                for rank, tensor in enumerate(incoming):
                    assert tensor.shape == made[rank].sent[number][self.rank].shape
                    tensor.copy_(made[rank].sent[number][self.rank])

            return SimpleNamespace(is_completed=is_completed, wait=wait)

        def abort(self):
            self.aborted.set()

    monkeypatch.setattr(dist, "ProcessGroupNCCL", Backend, raising=False)
    monkeypatch.setattr(torch.cuda, "set_device", lambda device: None)
    monkeypatch.setattr(torch, "zeros", lambda *shape, device=None: zeros(*shape))
    return made


def on_ranks(ranks, size, work=lambda joined: joined, check=lambda: None):
    store = RendezvousStore("127.0.0.1", one_node=True)

    def run(rank):
        return work(Group(Rendezvous(store.place, 1, size, 60), rank, "127.0.0.1", GPU, 60, check, all_pairs=True))

    with ThreadPoolExecutor(size) as threads:
        return [threads.submit(run, rank) for rank in ranks]


def give_up():
    raise Fault("no longer wanted")


def wait_for_the_joining_threads():
    for thread in threading.enumerate():
        if thread.name == "raygnn-join":
            thread.join(30)
            assert not thread.is_alive()


@pytest.mark.parametrize("way", [1, -1])
def test_a_ring_exchange_is_one_all_to_all(backends, way):
    def rows(sender, receiver):
        return torch.full((sender * receiver % 3, 2), 10.0 * sender + receiver)

    def exchange(joined):
        rank, turns = joined.rank, (1, 2, 3)
        expected = [rows((rank - turn * way) % 4, rank) for turn in turns]
        incoming = [torch.empty_like(each) for each in expected]
        wait = joined.start_ring([rows(rank, (rank + turn * way) % 4) for turn in turns], incoming, way)
        for turn in (0, *turns):
            wait(turn)
        joined.leave()
        return all(map(torch.equal, incoming, expected))

    assert all(each.result() for each in on_ranks(range(4), 4, exchange))
    assert all(len(each.sent) == 3 and each.aborted.is_set() for each in backends.values())


def test_nccl_is_not_started_while_a_rank_is_missing(backends):
    (joined,) = on_ranks([0], 2, check=give_up)
    assert "no longer wanted" in str(joined.exception())
    wait_for_the_joining_threads()
    assert not backends


def test_an_initialisation_that_lost_a_rank_is_aborted(backends):
    dist.ProcessGroupNCCL.silent = {1}
    joined = on_ranks([0, 1], 2, check=lambda: len(backends) == 2 and give_up())
    assert all("no longer wanted" in str(each.exception()) for each in joined)
    wait_for_the_joining_threads()
    assert [each.aborted.is_set() for each in backends.values()] == [True, True]


def test_a_failed_initialisation_is_aborted_and_reported(backends):
    dist.ProcessGroupNCCL.error = "unhandled cuda error"
    for joined in on_ranks([0, 1], 2):
        with pytest.raises(CollectiveError, match=r"could not join the others .* unhandled cuda error"):
            joined.result()
    assert [each.aborted.is_set() for each in backends.values()] == [True, True]


def test_a_backend_that_is_ready_too_late_is_aborted(monkeypatch):
    backend = mock.Mock()
    monkeypatch.setattr(nccl, "connect", lambda *args, all_pairs: args[-1].wait(30) and backend)
    on_ranks([0], 2, check=give_up)
    wait_for_the_joining_threads()
    backend.abort.assert_called_once()


def test_an_exchange_fails_as_a_fault(backends):
    first, _ = (each.result() for each in on_ranks([0, 1], 2))
    dist.ProcessGroupNCCL.error = "remote process exited"
    with pytest.raises(CollectiveError, match="An exchange between the trainers failed: remote process exited"):
        first.start_ring([torch.ones(1)], [torch.ones(1)], 1)(1)


def test_nccl_takes_exactly_the_interface_of_the_nodes_address(backends, monkeypatch):
    interfaces = {"eth10": [SimpleNamespace(address="192.0.2.1")], "eth1": [SimpleNamespace(address="192.0.2.2")]}
    monkeypatch.setattr(group.psutil, "net_if_addrs", lambda: interfaces)
    store = RendezvousStore("127.0.0.1", one_node=True)
    with pytest.raises(Fault, match="no longer wanted"):
        Group(Rendezvous(store.place, 1, 2, 44.5), 0, "192.0.2.2", GPU, 60, give_up)
    wait_for_the_joining_threads()
    names = "NCCL_SOCKET_IFNAME NCCL_NVLS_ENABLE TORCH_NCCL_NONBLOCKING_TIMEOUT TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"
    assert [os.environ[name] for name in names.split()] == ["=eth1", "0", "45", "0"]


def test_the_users_settings_are_kept(tmp_path):
    own = {"NCCL_NVLS_ENABLE": "1", "TORCH_NCCL_USE_COMM_NONBLOCKING": "0", "TORCH_NCCL_DUMP_ON_TIMEOUT": "1"}
    os.environ.update(own, TORCH_NCCL_ASYNC_ERROR_HANDLING="1")
    (tmp_path / ".nccl.conf").write_text("NCCL_RUNTIME_CONNECT=1\n")
    (tmp_path / "system.conf").write_text("# InfiniBand\nNCCL_SOCKET_IFNAME=ib\n")
    nccl.configure("eth1", 60)
    assert own.items() <= os.environ.items() and os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0"
    assert not {"NCCL_RUNTIME_CONNECT", "NCCL_SOCKET_IFNAME", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"} & set(os.environ)
