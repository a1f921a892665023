"""The status line, from events as the driver sends them, on a clock of the test's own."""

import re
import threading
from itertools import pairwise

import pytest

from raygnn.reporting import progress
from raygnn.reporting.progress import Display
from raygnn.spec.units import GB, MB
from raygnn.telemetry.events import EventLog, Pace
from raygnn.telemetry.metering import RangeUsage, Usage
from raygnn.telemetry.step_timings import StepTimings

STAMP = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d "
NODES = {"trainer 0": "a", "trainer 1": "b"}


class Job:
    """Two trainers on two nodes, with 1,000 epochs of 10 steps of 500 seeds. Validation takes 1 s."""

    def __init__(self, capsys):
        self.time, self.step, self._capsys = 0.0, 0, capsys
        self.display = Display(self.now)
        self.emit = (events := EventLog(self.display.show)).emit
        self._events = events

    def now(self):
        return self.time

    def start(self, resumed=0):
        plan = {"peak": 600 * MB, "budget": GB}
        self.emit("planned", nodes=[{"id": at, "name": at.upper(), "actors": [n], **plan} for n, at in NODES.items()])
        for name, node in NODES.items():
            self.emit("actor_ready", name=name, node=node)
        if resumed:
            self.step = resumed
            self.emit("resumed", step=resumed)
        self.emit("training_started", epochs=1000, steps=10_000)
        self._timings = StepTimings(NODES, [], "cpu", self._events, Pace(self))
        return self

    def train(self, steps, own_s=(0.5, 0.5), shards=(1, 1), phase="forward"):
        for _ in range(steps):
            self.time, self.step, usages = self.time + max(own_s), self.step + 1, [RangeUsage(), RangeUsage()]
            for usage, seconds, count in zip(usages, own_s, shards, strict=True):
                usage.add(Usage({phase: seconds, "allreduce": max(own_s) - seconds}, counts={"shards": count}))
            self.emit("step", step=self.step, epoch=(self.step + 9) // 10, loss=0.25)
            self._timings.add(self.step, 500, max(own_s), usages)
            if self.step % 10 == 0:
                self.time += 1
                self.emit("epoch", epoch=self.step // 10, loss=0.25, val={}, train_s=5, val_s=1)

    def wait(self, seconds):
        for _ in range(seconds):
            self.time += 1
            self.display.check()

    def lines(self):
        lines = self._capsys.readouterr().out.splitlines()
        assert all(re.match(STAMP, line) for line in lines)
        return [re.sub(STAMP, "", line) for line in lines]

    def statuses(self):
        return [line for line in self.lines() if " | " in line]


@pytest.fixture
def job(capsys):
    return Job(capsys)


def test_the_eta_counts_steps_and_validation_since_a_resumption(job):
    job.start(resumed=9000).emit("memory", nodes={"a": 500 * MB, "b": 400 * MB})
    job.train(35)
    job.lines()
    job.wait(10)
    # 965 steps of 0.5 s, and 97 validations of 1 s
    assert job.statuses()[-1].split(" | ") == [
        "epoch 904/1000, step 9035/10000",
        "ETA 9m40s",
        "1,000 seeds/s",
        "memory 900MB of 1.2GB planned",
        "loss 0.2500",
    ]


@pytest.mark.parametrize(("size", "over"), [(700 * MB, "700MB of 600MB planned, over the plan"), (2 * GB, "budget")])
def test_a_node_over_its_plan_is_not_hidden_by_the_others(job, size, over):
    job.start().emit("memory", nodes={"a": 100 * MB, "b": size})
    job.train(30)
    assert f"{over} on node B" in job.statuses()[-1]


def test_a_node_is_not_over_its_plan_while_a_worker_moves_away_from_it(job):
    job.start().emit("memory", nodes={"a": 400 * MB, "b": 580 * MB})
    job.emit("planned", nodes=[{"id": at, "name": at, "actors": [], "peak": 500 * MB, "budget": GB} for at in "ab"])
    job.train(30)
    assert "memory 980MB of 1.2GB planned |" in job.statuses()[-1]


def test_lines_go_on_while_a_job_waits_or_is_stuck_but_stay_few(job):
    job.emit("waiting", reason="2 jobs ahead of it")
    job.wait(20)
    assert job.statuses() == [f"preparing | waiting {each}s for 2 jobs ahead of it" for each in (10, 20)]
    job.start().train(25)
    job.wait(3600)
    stuck = [line for line in job.statuses() if "no step for" in line]
    assert 60 <= len(stuck) < 90 and stuck[-1].startswith("epoch 3/1000, step 25/10000 | ETA unknown | no step for 59m")


def test_a_log_gets_lines_when_no_event_comes(monkeypatch):
    printed, times = threading.Event(), iter(range(0, 10**9, 10))
    monkeypatch.setattr(progress, "_CHECK_S", 0.001)
    monkeypatch.setattr(Display, "_print", lambda self, text: printed.set())
    with Display(lambda: next(times)):
        assert printed.wait(60)


@pytest.mark.parametrize(
    "turns",
    [
        [(300, (0.5, 0.6), (1, 1))],
        [(300, (1.0, 0.5), (2, 1))],
        [(300, (0.5, 0.01), (1, 0))],
        [(1, (0.1, 0.5), (1, 1)), (1, (0.5, 0.1), (1, 1))] * 150,
        [(150, (0.5, 0.5), (1, 1)), (15, (0.5, 1.1), (1, 1)), (150, (0.5, 0.5), (1, 1))],
    ],
    ids=["nearly even", "more shards", "no shard", "each in turn", "a busy moment"],
)
def test_a_healthy_job_has_no_straggler(job, turns):
    job.start()
    for turn in turns:
        job.train(*turn)
    assert (lines := job.lines()) and not any("traggler" in line for line in lines)


def test_checkpoints_do_not_make_rank_0_a_straggler(job):
    job.start().train(100, (1, 0.1), phase="checkpoint")
    assert not any("traggler" in line for line in job.lines())


@pytest.mark.parametrize(("slow_s", "steps", "shards"), [(2, 15, 1), (1, 90, 1), (2, 15, 0)])
def test_a_slow_trainer_is_named_until_it_recovers(job, slow_s, steps, shards):
    job.start().train(steps, (0.5, slow_s), (shards, shards), "samples")
    (note,) = (line for line in job.lines() if line.startswith("Straggler"))
    assert f"trainer 1 on node B takes {slow_s}.00 s a {'shard' if shards else 'step'}, and the others 500 ms" in note
    assert note.endswith("waiting for samples.")
    job.train(50, shards=(shards, shards))
    assert "straggler" not in job.statuses()[-1]


@pytest.mark.parametrize("period_s", [1, 30])
def test_a_paused_worker_is_named_though_all_ranks_wait_alike(job, period_s):
    job.start().train(10)
    job.emit("paused", seconds={"trainer 1": 0.5}, wall_s=period_s)
    job.wait(11)
    assert not any("traggler" in line for line in job.lines())
    for _ in range(15):
        job.wait(period_s)
        job.emit("paused", seconds={"trainer 0": 0.9 * period_s}, wall_s=period_s)
    lines = job.lines()
    assert sum(line.startswith("Straggler: trainer 0 on node A was paused for") for line in lines) == 1
    named = ["straggler: trainer 0" in line for line in lines if " | " in line]
    assert named[-1] and all(later or not earlier for earlier, later in pairwise(named))
    job.wait(120)
    assert "straggler" not in job.statuses()[-1]


def test_a_lost_worker_stays_on_the_line_and_its_replacement_is_not_blamed(job):
    job.start().train(15, (0.5, 2))
    job.emit("paused", seconds={"trainer 1": 9}, wall_s=10)
    job.emit("actor_lost", name="trainer 1")
    job.emit("actor_lost", name="sampler 1.0")
    job.wait(3)
    assert re.search(r"seeds/s \| lost: trainer 1 and 1 more \(\ds ago\)", job.statuses()[-1])
    for name in ("trainer 1", "sampler 1.0"):
        job.emit("actor_ready", name=name, node="b")
    job.wait(600)
    assert re.search(r"lost: sampler 1.0 and 1 more \(\d+m\d\ds ago, replaced\)", job.statuses()[-1])


def test_the_final_pass_has_an_eta_of_its_own(job):
    job.start().emit("trained", step=0)
    for batch in range(1, 6):
        job.wait(2)
        job.emit("predicting", step=batch, steps=100)
    assert job.statuses()[-1] == "predicting, batch 4/100 | ETA 3m12s"


def test_a_terminal_that_has_shown_nothing_for_a_while_gets_a_status_line(capsys, monkeypatch):
    monkeypatch.setattr("sys.stdout.isatty", lambda: True)
    job = Job(capsys)
    job._events.notify("stage", doing="writing the results", rows=2_000_000)
    job.wait(25)
    assert not capsys.readouterr().out
    job.wait(10)
    assert capsys.readouterr().out.startswith("writing the results, 2,000,000 rows")
