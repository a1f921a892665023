"""What the local executor promises beyond the result: it is the caller's process, and leaves that as it was."""

import gc
import json
import os
import pty
import random
import re
import signal
import subprocess
import sys
import threading
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
import yaml

import raygnn
from raygnn.runtime.local.callers_state import borrowed
from raygnn.training.data import devices
from tests.support.clusters import events, wait_for
from tests.support.models import Net
from tests.support.shops import LINKS, shop_tables
from tests.support.victims import Result

HOOKS = []


class Hooked(Net):
    """It calls the test's functions at each step. They are not part of the object, which is copied."""

    def forward(self, x, edge_index):
        for hook in HOOKS if self.training else ():
            hook()
        return super().forward(x, edge_index)


@pytest.fixture
def hooked(job):
    job["model"], job["training"]["epochs"] = {"import": f"{__name__}:make", "trim": False}, 4
    yield job
    HOOKS.clear()


def make(out_channels):
    return Hooked(out_channels)


def at_call(number, action):
    calls = iter(range(1, 10**6))
    HOOKS[:] = [lambda: next(calls) == number and action()]


def callers_state():
    return {
        "threads": torch.get_num_threads(),
        "generators": (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()),
        "modes": (torch.get_default_dtype(), torch.is_grad_enabled(), gc.isenabled()),
        "matmul": (torch.get_float32_matmul_precision(), torch.backends.cuda.matmul.fp32_precision),
        "handlers": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "environment": dict(os.environ),
        "process group": dist.is_initialized(),
    }


@pytest.mark.parametrize(
    ("model", "dtype"), [({"name": "sage"}, torch.float64), ({"import": "tests.support.models:Net"}, torch.float32)]
)
def test_the_callers_process_is_left_as_it_was(job, model, dtype, monkeypatch, request):
    glibc = []
    monkeypatch.setattr(devices, "_call_glibc", lambda function, *args: glibc.append(function))
    monkeypatch.delenv("OMP_NUM_THREADS")
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    job |= {"model": model, "training": job["training"] | {"epochs": 2}}
    expected = events(raygnn.train(job, output=f"{job['output']}-plain").path, "step")

    torch.set_num_threads(5)
    torch.set_float32_matmul_precision("medium")
    torch.set_default_dtype(dtype)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):
        before, threads, callers_list = callers_state(), set(threading.enumerate()), []
        run = raygnn.train(job)
        raygnn.predict(run, output=f"{job['output']}-scores")
        with raygnn.loader(job) as loader:
            next(loader.batches())
        assert callers_state() == before
    wait_for(lambda: set(threading.enumerate()) <= threads, f"the end of {set(threading.enumerate()) - threads}", 30)
    assert "mallopt" not in glibc
    assert any(each is callers_list for each in gc.get_objects()), "gc.freeze has hidden it from the collector"
    assert [step["loss"] for step in events(run.path, "step")] == [step["loss"] for step in expected]


@pytest.mark.parametrize("in_autocast", [False, True])
def test_bf16_computes_with_the_weights_of_the_present_step(in_autocast):
    layer, x = torch.nn.Linear(1, 1, bias=False), torch.ones(1, 1)
    with torch.autocast("cpu", torch.bfloat16) if in_autocast else nullcontext(), borrowed("cpu"):
        for weight in (1, 2):
            torch.nn.init.constant_(layer.weight, weight)
            with torch.autocast("cpu", torch.bfloat16):
                assert layer(x).item() == weight


def test_tf32_on_a_cpu_trains_in_fp32_and_says_so(job):
    job["training"] |= {"epochs": 1}
    plain = raygnn.train(job, output=f"{job['output']}-plain")
    run = raygnn.train(job, overrides={"training.precision": "tf32"})
    assert json.loads(Path(run.path, "result.json").read_text())["precision"] == "fp32"
    assert any("no tf32 instructions" in each["text"] for each in events(run.path, "note"))
    assert [step["loss"] for step in events(run.path, "step")] == [step["loss"] for step in events(plain.path, "step")]


def test_the_callers_default_device_does_not_reach_the_trainer(job):
    with torch.device("meta"):
        assert raygnn.train(job, training={"epochs": 1}).metrics["test"]["loss"] > 0
        assert torch.empty(1).is_meta


def test_runs_leave_no_socket_or_native_thread_behind(job):
    def left_after(seed):
        raygnn.train(job, seed=seed, training={"epochs": 1}, overwrite=True)
        gloo = [each for each in Path("/proc/self/task").glob("*/comm") if "gloo" in each.read_text()]
        return len(gloo), len(psutil.Process().net_connections())

    gc.collect()
    gc.disable()
    try:
        assert left_after(1) == left_after(2)
    finally:
        gc.enable()


def test_a_module_is_copied_with_what_its_lambdas_refer_to(job):
    class WithLambda(Net):
        def __init__(self):
            super().__init__(3)
            self.last = torch.nn.Linear(3, 3)
            self.head = lambda h: self.last(h)

        def forward(self, x, edge_index):
            return self.head(super().forward(x, edge_index))

    given = WithLambda()
    run = raygnn.train(job, model=given, training={"epochs": 2})
    assert given.last.weight.grad is None and not torch.equal(run.model.last.weight, given.last.weight)
    assert torch.equal(run.model.head(torch.ones(3)), run.model.last(torch.ones(3)))


def test_the_model_runs_on_the_callers_thread_and_its_class_keeps_its_globals(hooked):
    seen, forward = [], Hooked.forward
    HOOKS.append(lambda: seen.append(threading.current_thread()))
    raygnn.train(hooked, model=Hooked(3))
    assert set(seen) == {threading.current_thread()} and len(seen) == 4 * 4 * 2
    assert Hooked.forward is forward


WITH_A_BREAKPOINT = """
import torch
from torch_geometric.nn import SAGEConv

class Net(torch.nn.Module):
    def __init__(self, in_channels, out_channels):
        super().__init__()
        self.conv, self.has_stopped = SAGEConv(in_channels, out_channels), False

    def forward(self, x, edge_index):
        if self.training and not self.has_stopped:
            self.has_stopped = True
            breakpoint()
        return self.conv(x, edge_index)
"""


@pytest.mark.slow
def test_a_breakpoint_may_outlast_every_deadline_and_ray_is_never_imported(job, tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)  # The tests' own `ray.init` sets it.
    monkeypatch.setenv("TERM", "xterm")
    job["model"], job["training"]["epochs"] = "stopping:Net", 2
    job["resources"] |= {"step_timeout_s": 1, "heartbeat_timeout_s": 2, "start_timeout_s": 1}
    (tmp_path / "stopping.py").write_text(WITH_A_BREAKPOINT)
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(job))
    code = "import sys; sys.modules['ray'] = None; from raygnn.cli import main; main()"
    typed = "p 'features', x.shape[1]\nimport time; time.sleep(2.5)\ncontinue\n"
    command = [sys.executable, "-c", code, "run", tmp_path / "job.yaml"]
    terminal, its_end = pty.openpty()
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=its_end, text=True) as process:
        os.close(its_end)
        process.stdin.write(typed)
        process.stdin.close()
        shown = b""
        with suppress(OSError), os.fdopen(terminal, "rb", buffering=0) as screen:  # It raises when the process ends.
            while block := screen.read(4096):
                shown += block
    assert process.returncode == 0
    before, session = re.split(r"stopping.py\(1[34]\)forward", shown.decode())
    assert "━" in before and "━" not in session and "(Pdb) ('features', 6)" in session
    assert not events(job["output"], "actor_lost")


@pytest.fixture
def interruptible():
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("signals reach only the main thread")
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background jobs ignore it.
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_inside_a_step_saves_that_step_and_the_run_resumes_to_the_last_bit(hooked, interruptible, tmp_path):
    calm = Result.of(raygnn.train(hooked, output=tmp_path / "calm").path)
    at_call(2 * 6 - 1, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        raygnn.train(hooked)
    assert [event["step"] for event in events(hooked["output"], "checkpoint")] == [6]
    assert raygnn.load_run(hooked["output"]).result["status"] == "interrupted"
    assert Result.of(raygnn.train(hooked).path) == calm


def test_a_second_ctrl_c_ends_the_step_at_once_and_the_last_checkpoint_stands(hooked, interruptible, tmp_path):
    hooked["checkpoints"] = {"every_steps": 4}
    calm = Result.of(raygnn.train(hooked, output=tmp_path / "calm").path)
    at_call(2 * 7, lambda: [signal.raise_signal(signal.SIGINT), signal.raise_signal(signal.SIGINT), pytest.fail()])
    with pytest.raises(KeyboardInterrupt):
        raygnn.train(hooked)
    assert [event["step"] for event in events(hooked["output"], "checkpoint")] == [4]
    assert Result.of(raygnn.train(hooked).path) == calm


def terminated_while_built(out_channels, once_there_is):
    if Path(once_there_is).exists():
        signal.raise_signal(signal.SIGTERM)
    return Net(out_channels)


def test_sigterm_while_the_model_is_built_is_not_blamed_on_it(job, interruptible):
    def train(once_there_is):
        model = {"import": f"{__name__}:terminated_while_built", "args": {"once_there_is": str(once_there_is)}}
        before = signal.signal(signal.SIGTERM, signal.SIG_DFL)
        try:
            with pytest.raises(SystemExit, match="143"):
                raygnn.train(job, model=model)
        finally:
            signal.signal(signal.SIGTERM, before)

    train(Path.cwd())  # The driver's trial comes before the run folder.
    assert not Path(job["output"]).exists()
    train(job["output"])
    assert raygnn.load_run(job["output"]).result["status"] == "interrupted"


def test_what_resuming_accepts_and_refuses(hooked, tmp_path, capsys):
    def fail():
        raise KeyError("a mistake")

    hooked["checkpoints"], run = {"every_steps": 3, "keep": 3}, tmp_path / "run"
    calm = Result.of(raygnn.train(hooked, output=tmp_path / "calm").path)
    at_call(2 * 8, fail)
    with pytest.raises(raygnn.RunError, match="a mistake"):
        raygnn.train(hooked)
    *_, good, damaged = sorted((run / "checkpoints").iterdir())
    (damaged / "trainer.safetensors").write_bytes(b"?")
    (run / "checkpoints/000009-step-9").mkdir()  # as a driver leaves it that is killed while it writes

    with pytest.raises(raygnn.InputError, match=r"differs in training\.batch_size \(was 13, now 14\)"):
        raygnn.train(hooked, training={"batch_size": 14})
    chosen_again = {"training.shards": "auto", "graph.partitions": "auto", "resources.trainers": 1}
    assert Result.of(raygnn.train(hooked, training={"epochs": 3}, overrides=chosen_again).path) != calm
    assert damaged.name in capsys.readouterr().out
    assert Result.of(raygnn.train(hooked).path) == calm
    assert [event["step"] for event in events(run, "resumed")] == [int(good.name.split("-")[-1]), 12]


def test_settings_that_have_no_effect_here_are_named(job, capsys):
    resources = {"trainers": 3, "samplers": 2, "placement": {"trainers": {"market": "spot"}}}
    run = raygnn.train(job, training={"epochs": 1}, resources=resources)
    out = capsys.readouterr().out
    assert all(part in out for part in ("the work of 3", "resources.samplers has no", "resources.placement has no"))
    assert events(run.path, "planned")[0]["shards"] == 3
    assert "1 trainer on CPUs, 2 partitions and 3 shards" in str(raygnn.plan(job, resources=resources))


def test_the_hash_partitioner_and_many_files_need_no_cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:1")  # It would be refused if it were looked at.
    graph = shop_tables(tmp_path / "shop") | {"partitions": 2, "partitioner": "hash"}
    header, *rows = (tmp_path / "shop/buys.csv").read_text().splitlines(keepends=True)
    (tmp_path / "shop/buys.csv").unlink()
    (tmp_path / "shop/buys.csv").mkdir()
    for part in range(2):
        (tmp_path / f"shop/buys.csv/{part}.csv").write_text("".join([header, *rows[part::2]]))
    keys = {"training": {"epochs": 1}, "resources": {"executor": "local"}, "output": tmp_path / "run"}
    assert len(raygnn.train(graph=graph, task=LINKS, **keys).predictions) == len(rows)
