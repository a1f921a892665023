"""Learned embeddings in shared memory: the update beside torch's, a kill at every line of it, and calls counted."""

import itertools
import multiprocessing
import os
import signal
import sys
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch

import raygnn
from raygnn.embeddings import shared_table
from raygnn.embeddings.partitions import MappedPartitions
from raygnn.embeddings.shared_table import SharedTable
from raygnn.runtime.node.readings import embedding_bytes
from raygnn.runtime.workers.graph import PartitionWorker
from raygnn.spec.errors import CollectiveError
from tests.support.graphs import make_store
from tests.support.ranks import Partitions, setup_for
from tests.support.shops import LINKS, shop

USERS = {0: np.arange(24)}
TRAINING = {"lr": 0.1, "epochs": 100, "lr_schedule": "cosine", "clip_grad_norm": 2, "embedding_weight_decay": 0.01}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return make_store(tmp_path_factory.mktemp("shop"), data=shop(), task=LINKS)


@pytest.fixture
def start(store, monkeypatch):
    """Return the worker's table, and a function that maps it as a trainer does. An update takes two blocks."""
    monkeypatch.setattr(shared_table, "_VALUES_AT_ONCE", 3 * 12)
    setup = setup_for(store, task=LINKS, model={"embeddings": 3}, training=TRAINING)

    def start():
        rows = Partitions(store.path, setup)._rows[0]
        return rows, partial(SharedTable, store.manifest, 0, setup.learned, rows.path)

    return start


def gradients(step, shard):
    random = np.random.default_rng([step, shard])
    return random.permutation(20)[:9], random.standard_normal((9, 3), np.float32)


def push(table, generation, step, shards=(0, 1, 2)):
    for shard in shards:
        table.push(generation, step, shard, {0: gradients(step, shard)})


def test_updates_by_any_process_equal_torchs_sparse_adam(start):
    rows, mapped = start()
    tables, plain = [rows, mapped(), mapped()], torch.tensor(rows.pull(1, 0, USERS)[0], requires_grad=True)
    optimizer = torch.optim.SparseAdam([plain], 0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 100)
    for step in range(1, 101):
        total = torch.zeros_like(plain)
        for shard in (2, 0, 1):
            push(tables[(step + shard) % 3], 1, step, [shard])
            total.index_add_(0, torch.tensor(gradients(step, shard)[0]), torch.tensor(gradients(step, shard)[1]))
        touched = total.any(dim=1, keepdim=True)
        plain.grad = (touched * (total.renorm(2, 0, 2) + 0.01 * plain.detach())).to_sparse(1)
        optimizer.step()
        scheduler.step()
    np.testing.assert_allclose(tables[1].pull(1, 100, USERS)[0], plain.detach(), atol=1e-4)


class Killed(BaseException):
    pass


def cut_short(work, line):
    """Run `work`, and end it before this one of the table's lines, counted as they run. Tell if it got that far."""
    lines = itertools.count()

    def trace(frame, event, argument):
        is_traced = frame.f_code.co_filename == shared_table.__file__ and frame.f_code.co_name != "_locked"
        if is_traced and event == "line" and next(lines) == line:
            raise Killed
        return trace if is_traced else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    except Killed:
        return True
    finally:
        sys.settrace(before)
    return False


@pytest.mark.parametrize("survivors_did", [1, 2])
def test_a_trainer_that_ends_at_any_line_of_an_update_changes_no_bit(start, survivors_did):
    calm = start()[0]
    for step in (1, 2, 3):
        push(calm, 1, step)
    calm.catch_up(3)
    rows, mapped = start()
    for line in itertools.count():
        rows.reset(0)
        rows.align(0, 1)
        push(rows, 1, 1)
        push(rows, 1, 2)
        victim = mapped()
        was_cut = cut_short(partial(push, victim, 1, 3, [1]), line)  # This applies step 2 first.
        victim.close()
        rows.align(survivors_did, 2)
        for step in range(survivors_did + 1, 4):
            push(rows, 2, step)
        rows.catch_up(3)
        np.testing.assert_array_equal(rows.tables[0], calm.tables[0])
        if not was_cut:
            break
    assert line > 50


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_frozen_holder_of_the_lock_can_be_waited_out_and_a_killed_one_frees_it(start, monkeypatch):
    (calm, _), (rows, mapped) = start(), start()
    push(calm, 1, 1)
    push(rows, 1, 1)
    adam = shared_table.kernels.adam

    def freeze_after_a_block():
        table = mapped()
        shared_table.kernels.adam = lambda *arguments: (adam(*arguments), os.kill(os.getpid(), signal.SIGSTOP))
        table.pull(1, 1, USERS)

    def give_up():
        raise CollectiveError("given up")

    monkeypatch.setattr("raygnn.embeddings.shared_memory._CHECK_PERIOD_S", 0)
    (victim := multiprocessing.get_context("fork").Process(target=freeze_after_a_block)).start()
    try:
        assert os.WIFSTOPPED(os.waitpid(victim.pid, os.WUNTRACED)[1])
        assert (rows.tables[0] != calm.tables[0]).any()
        wait = MappedPartitions({0: mapped(give_up)}, 1, None).pull(0, 1, USERS)
        with pytest.raises(CollectiveError):
            wait()
    finally:
        victim.kill()
        victim.join()
    np.testing.assert_array_equal(mapped().pull(1, 1, USERS)[0], calm.pull(1, 1, USERS)[0])


def test_a_trainer_of_an_earlier_generation_is_refused(start):
    rows, mapped = start()
    late = mapped()
    rows.align(0, 2)
    for call in (partial(push, late, 1, 1), partial(late.pull, 1, 0, USERS)):
        with pytest.raises(CollectiveError):
            call()


def test_a_job_on_one_node_makes_no_calls_for_its_embeddings_and_frees_them(job, tmp_path, monkeypatch):
    calls, held = Counter(), []
    for name in ("pull", "push"):
        monkeypatch.setattr(PartitionWorker, name, counting(calls, getattr(PartitionWorker, name)))
    job |= {"graph": {"store": make_store(tmp_path, data=shop(), partitions=2, task=LINKS).path}, "task": LINKS}
    job["training"] |= {"epochs": 2, "batch_size": 32}
    before = embedding_bytes([os.getpid()])
    mapped = raygnn.train(job, callbacks=[lambda *_: held.append(embedding_bytes([os.getpid()]))])
    assert not calls and embedding_bytes([os.getpid()]) <= before < max(held)

    monkeypatch.setattr("raygnn.runtime.workers.trainer.embeddings_of", lambda graph, _: MappedPartitions({}, 0, graph))
    called = raygnn.train(job, output=tmp_path / "called")
    assert calls["pull"] > calls["push"] >= len(mapped.result["epochs"])
    assert called.predictions.to_arrow().equals(mapped.predictions.to_arrow())


def counting(calls, method):
    def counted(*arguments):
        calls[method.__name__] += 1
        return method(*arguments)

    return counted
