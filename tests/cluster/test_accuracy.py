"""Cora and Facebook pages, with two partitions and two trainers on two Ray nodes."""

import pytest

from tests.support.clusters import events
from tests.support.examples import check_cora, check_facebook, example_runs

pytestmark = pytest.mark.slow


@pytest.fixture
def runs(real_graphs, cluster, tmp_path, monkeypatch):
    run_example = example_runs("ray", real_graphs, tmp_path, monkeypatch)

    def on_two_nodes(job):
        runs = run_example(job)
        for role in ("trainer", "partition"):
            assert len({event["node"] for event in events(runs[0].path, "actor_ready") if event["role"] == role}) == 2
        return runs

    return on_two_nodes


def test_cora_on_the_whole_graph(runs):
    check_cora(done := runs("cora-full"))
    measured = events(done[0].path, "dependencies")[0]["costs"]
    assert all(costs["link"]["byte_s"] > 0 and min(costs["vertex_s"]) > 0 for costs in measured)


def test_facebook(runs, real_graphs):
    check_facebook(runs("facebook"), real_graphs)
