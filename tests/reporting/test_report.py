"""Reports on made-up steps, which go through the same `StepTimings` as real ones."""

import json
import re
import subprocess
import sys
import time
from html.parser import HTMLParser

import pytest
import yaml
from IPython.display import DisplayHandle
from typer.testing import CliRunner

import raygnn
from raygnn.cli import app
from raygnn.reporting.cell_display import CellDisplay
from raygnn.reporting.diagnosis import findings
from raygnn.reporting.page import curves
from raygnn.reporting.record import Record
from raygnn.reporting.step_profile import StepProfile
from raygnn.reporting.templating import render
from raygnn.telemetry.clock import Clock
from raygnn.telemetry.events import EventLog, Pace
from raygnn.telemetry.metering import RangeUsage, Usage
from raygnn.telemetry.step_timings import WARM_UP_STEPS, StepTimings

MARKUP = '" onload="x" {{ 7 * 7 }}</title></svg><script>alert(1)</script><img src=x>[bold]&amp;\x1b[2J'


def rank(forward=0.06, cpu=1.0, counts=None, **seconds):
    work = {"shards": 1, "nodes": 50, "edges": 100, "compute_s": cpu * (forward + 0.04)} | (counts or {})
    return Usage(
        {"forward": forward, "backward": 0.04, **seconds}, {}, work, {("features", 0): 2048}, {("features", 0): 1}
    )


def make_run(folder, ranks, allreduce=0.001, name="job", steps=10, seeds=100, cache=0, epochs=2, gpus=None):
    """The ranks all wait for the last, and then for the all-reduce. Warm-up takes ten times as long.

    For a run on GPUs, `gpus` has more fields of each node's plan.
    """
    folder.mkdir()
    (folder / "result.json").write_text(
        json.dumps({"format": "raygnn-run", "version": 1, "status": "running", "identity": {}})
    )
    resources = {"feature_cache": "auto", "memory_per_node": "1GB"}
    spec = {"name": name, "training": {"shards": 3}, "resources": resources, "checkpoints": {"every_s": 60}}
    (folder / "spec.yaml").write_text(yaml.safe_dump(spec))
    events, homes = EventLog(lambda event: None), {f"trainer {at}": f"node{at}" for at in range(len(ranks))}
    wall_s = max(sum(each.seconds.values()) for each in ranks) + allreduce
    for each in ranks:
        each.seconds["allreduce"] = wall_s - sum(each.seconds.values())
    usages = [RangeUsage(each, [each.seconds["allreduce"]], [each.seconds.get("exchange", 0)]) for each in ranks]
    with (folder / "events.jsonl").open("wb") as file:
        events.write_to(file)
        events.emit("run_started")
        plan = {"name": name, "budget": 2**30, "peak": 2**29, "cache": cache, **(gpus or {})}
        events.emit("planned", nodes=[{"id": node, **plan} for node in homes.values()])
        events.emit("memory", nodes={"node0": 2**29})
        events.emit("training_started", epochs=epochs, steps=epochs * steps)
        timings = StepTimings(homes, list(homes.values()), "cuda" if gpus else "cpu", events, Pace(Clock()))
        for step in range(1, 1 + epochs * steps):
            events.emit("step", step=step, epoch=1, loss=1 / step if step != 5 else None, trainers=len(ranks))
            timings.add(step, seeds, wall_s * (10 if step <= WARM_UP_STEPS else 1), usages)
        timings.flush()
        events.emit("epoch", epoch=1, val={name: 0.5}, val_s=0)
        events.emit("actor_lost", name=name, node="node0", cause=name)
    return folder


@pytest.mark.parametrize(
    ("ranks", "keys", "cause", "advice"),
    [
        ([rank(), rank()], {}, "compute", "training.precision=bf16"),
        ([rank(), rank(samples=0.1)], {}, "samples", "for trainer 1 cannot keep up"),
        (
            [rank(), rank(fetch=0.1, counts={"cache_misses": 9})],
            {},
            "fetch",
            "there is no cache. To make room for more rows, raise resources.memory",
        ),
        ([rank(fetch=0.1, counts={"cache_misses": 3, "cache_hits": 1})], {"cache": 2**20}, "fetch", "1.0MB serves 25%"),
        ([rank(), rank(0.2), rank()], {}, "slow_rank", "trainer 1 on node job computes for 240 ms"),
        ([rank(), rank(0.2, counts={"shards": 2})], {}, "slow_rank", "Set training.shards=4, a multiple of the 2"),
        ([rank(cpu=0.5), rank(cpu=0.5)], {}, "cores", "for only 50%"),
        ([rank(cpu=0.3), rank(0.12, cpu=0.2)], {}, "cores", "Give the cluster nodes more cores"),
        ([rank(), rank()], {"allreduce": 0.05}, "allreduce", "raise training.batch_size"),
        ([rank(exchange=0.2), rank()], {}, "exchange", "activations of neighbours"),
        ([rank(exchange=0.2), rank(0.25)], {}, "slow_rank", "trainer 1 on node job"),
        ([rank(checkpoint=0.1), rank()], {}, "checkpoint", "raise checkpoints.every_s"),
    ],
)
def test_the_cause_is_named_and_not_the_wait_for_it(tmp_path, ranks, keys, cause, advice):
    report = raygnn.report(make_run(tmp_path / "run", ranks, **keys))
    assert report.bottleneck == cause and advice in re.search("Bottleneck.*", str(report))[0]
    assert "the mean of 17 steps" in str(report) and "add up to 100%" in str(report)


@pytest.mark.parametrize("phase", ["samples", "gather", "copy"])
@pytest.mark.parametrize(
    ("gpus", "advice"),
    [
        (None, []),
        ({"graph_on": "host", "why_host": None}, ["To sample and gather on the GPU, set resources.graph_on=auto."]),
        (
            {"graph_on": "host", "why_host": "sampling is temporal"},
            ["resources.graph_on cannot move this work to the GPU, since sampling is temporal."],
        ),
        ({"graph_on": "device", "device_share": 1}, []),
    ],
)
def test_a_starved_gpu_is_advised_to_hold_the_graph_only_if_it_can(tmp_path, phase, gpus, advice):
    record = Record.read(make_run(tmp_path / "run", [rank(**{phase: 0.2})], gpus=gpus))
    first = findings(record, StepProfile.of(record))[0]
    assert first.cause == phase
    assert re.findall(r"(?:To sample and gather|resources.graph_on cannot).*", first.text) == advice


def test_twice_the_trainers_and_the_same_epoch(tmp_path):
    two = make_run(tmp_path / "two", [rank(), rank()], allreduce=0.02)
    four = make_run(tmp_path / "four", [rank() for _ in range(4)], allreduce=0.14, steps=5, seeds=200)
    text = " ".join(str(report := raygnn.report(two, four)).split())
    for part in (
        "seeds per step 100 200 seeds per step and trainer 50 50 steps per epoch 10 5 time per step 120 ms 240 ms",
        "1.00 times A's speed. Perfect scaling would give 2 times, so the efficiency is 50%",
        "takes 600 ms more than with perfect scaling, because of the gradient all-reduce (100%).",
    ):
        assert part in text
    assert report.path is None and raygnn.report(two, four, output=tmp_path / "both.html").path.exists()


def test_markup_stays_text(tmp_path):
    class Page(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.update([tag, *dict(attributes)])

        def handle_data(self, text):
            texts.append(text)

    run = make_run(tmp_path / "run", [rank(), rank(0.3)], name=MARKUP)
    report = raygnn.report(run)
    pages = report.path.read_text(), raygnn.report(run, run)._repr_html_(), raygnn.load_run(run)._repr_html_()
    progress = render("progress.html", log=MARKUP, progress=(MARKUP, 1, 2), status=MARKUP, curves=[])
    for page in (*pages, progress):
        tags, texts = set(), []
        Page().feed(page)
        assert not tags & {"script", "img", "onload"} and MARKUP in "".join(texts)
    assert MARKUP.replace("\x1b", r"\x1b") in str(report) and "\x1b" not in str(report)


def test_jinja2_is_imported_only_to_render_a_page(tmp_path):
    code = (
        "import sys, raygnn, raygnn.jobs.execution\n"
        "report = raygnn.report(sys.argv[1], sys.argv[1])\n"
        "print('jinja2' in sys.modules, bool(report._repr_html_()), 'jinja2' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", code, make_run(tmp_path / "run", [rank()])], text=True)
    assert printed.split() == ["False", "True", "True"]


def test_runs_that_are_cut_off_or_damaged_or_none(tmp_path, monkeypatch):
    def command(*arguments):
        return CliRunner().invoke(app, ["report", *map(str, arguments)], catch_exceptions=False)

    run = make_run(tmp_path / "run", [rank()])
    lines = (run / "events.jsonl").read_text().splitlines(keepends=True)
    for count in range(len(lines)):
        (run / "events.jsonl").write_text("".join(lines[:count]) + lines[count][:20])
        assert (result := command(run)).exit_code == 0 and "damaged" not in result.stdout
    assert "Bottleneck" in result.stdout and f"Charts are in {run}/report.html" in result.stdout
    (run / "events.jsonl").write_text("".join([*lines[:5], "\0\0\n", *lines[5:]]))
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 600)
    assert "damaged lines of events.jsonl: 6." in command(run).stdout and "has probably died" in command(run).stdout

    (run / "events.jsonl").write_text("".join(lines[:3]))
    assert "No step has been timed in A, B." in command(run, run).stdout
    assert "does not end in .html" in command(run, "--output", run / "events.jsonl").stderr
    (run / "events.jsonl").write_text("".join(lines).replace('"ranks"', '"rnks"'))
    for place, message in {run: "not as raygnn wrote them", tmp_path: "is not a run folder"}.items():
        assert (result := command(place)).exit_code == 2 and message in result.stderr


def test_a_run_that_went_back_and_failed_without_a_word(tmp_path):
    run = make_run(tmp_path / "run", [rank()])
    with (run / "events.jsonl").open("a") as file:
        for event in ({"event": "resumed", "step": 4}, {"event": "step", "step": 5, "epoch": 1, "loss": 1}):
            print(json.dumps({"time": time.time(), "trainers": 1} | event), file=file)
    result = json.loads((run / "result.json").read_text())
    (run / "result.json").write_text(json.dumps(result | {"status": "failed", "error": ""}))
    assert "failed\n5 of 20 steps, 0 epochs." in str(raygnn.report(run))


@pytest.mark.parametrize("losses", [[1e-14, 3e-15], [1e-45], [0, 0], [3e38, 1e-30], [-2, -2], [None, 1]])
def test_losses_of_any_size_are_drawn(losses):
    (chart,) = curves([{"step": at, "loss": loss} for at, loss in enumerate(losses, 1)], [])
    heights = [y for y, _ in chart.y_ticks]
    assert len(set(heights)) == len(heights) > 1


def test_a_notebooks_cell_shows_the_log_a_bar_and_the_curves(monkeypatch):
    drawn = []
    monkeypatch.setattr(DisplayHandle, "update", lambda self, html: drawn.append(html.data))
    with CellDisplay() as display:
        display.show({"event": "training_started", "epochs": 2, "steps": 2000})
        display.show({"event": "step", "epoch": 1, "step": 3, "loss": 0.5})
        display.show({"event": "note", "text": "<b>a note"})
    for part in ("&lt;b&gt;a note", "step 3 of 2,000", '<progress value="3" max="2000">', "<polyline"):
        assert part in drawn[-2]
    assert "a note" in drawn[-1] and "<progress" not in drawn[-1] and "<html" not in drawn[-1]
