"""Real runs with a planted cause, which the report must name."""

import os
import signal
import threading
import time
from contextlib import contextmanager

import pytest

import raygnn
from tests.benchmarks.hosts import run_raygnn
from tests.support.clusters import events, wait_for

pytestmark = pytest.mark.slow


@contextmanager
def once_ready(output, name, harm):
    def wait_and_harm():
        found = wait_for(lambda: [each for each in events(output, "actor_ready") if each["name"] == name], name)
        while not events(output, "trained") and not ended.is_set():
            harm(found[0]["pid"])

    ended, thread = threading.Event(), threading.Thread(target=wait_and_harm)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join(150)


def test_a_slow_sampler(cluster, job):
    def hold_back(pid):
        os.kill(pid, signal.SIGSTOP)
        time.sleep(0.3)
        os.kill(pid, signal.SIGCONT)
        time.sleep(0.005)

    with once_ready(job["output"], "sampler 1.0", hold_back):
        run = raygnn.train(job, training={"epochs": 8}, task={"predict": [], "inference": "sampled"})
    print(report := raygnn.report(run))
    assert report.bottleneck == "samples" and "for trainer 1 cannot keep up. Raise resources.samplers" in str(report)


def test_one_slow_rank(cluster, job, tmp_path):
    def slow_down(pid):
        (tmp_path / f"slowly {pid}").touch()
        time.sleep(0.1)

    model = {"import": "tests.support.models:Steered", "args": {"orders": str(tmp_path)}}
    with once_ready(job["output"], "trainer 0", slow_down):
        run = raygnn.train(job, model=model, training={"epochs": 4}, task={"predict": [], "inference": "sampled"})
    print(report := raygnn.report(run))
    assert report.bottleneck == "slow_rank" and "of a step. trainer 0 on node" in str(report)


@pytest.mark.skipif(not os.environ.get("RAYGNN_TEST_HOSTS"), reason="RAYGNN_TEST_HOSTS is not set")
def test_no_cache_on_a_throttled_link(tmp_path):
    graph = {"synthetic": {"nodes": 3000, "features": 256, "mixing": 0.5}, "split": {"train": 0.6}}
    store = raygnn.partition(graph=graph, output=tmp_path / "store")
    keys = ["model.hidden=16", "training.batch_size=128", "resources.feature_cache=0", "task.inference=sampled"]
    ran = run_raygnn(store.path, 1, 0, keys, mbit=40, output=tmp_path / "run")
    print(report := raygnn.report(tmp_path / "run"))
    assert report.bottleneck == "fetch" and "there is no cache. Set resources.feature_cache=auto" in str(report)
    counted = sum(route["bytes"] for event in events(tmp_path / "run", "timing") for route in event["traffic"])
    assert 0.7 * ran["link_bytes"] < counted < ran["link_bytes"]
