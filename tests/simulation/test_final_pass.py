"""The final pass is made as the job says, whatever becomes of the cluster."""

import pytest

from raygnn.spec.errors import GaveUp, NoRoom
from raygnn.spec.units import MB
from tests.simulation.trainer import Trainer


@pytest.mark.parametrize("inference", ["layerwise", "sampled"])
def test_a_node_with_room_only_to_train_joins_only_a_job_that_samples_to_the_end(simulate, monkeypatch, inference):
    monkeypatch.setattr("raygnn.planning.memory.whole_graph._BASE", 1300 * MB)
    job, cluster = simulate(1, epochs=20)
    job.start({"task.inference": inference}).expect("step")
    small = cluster.add_node()
    small.resources["memory"] = 1900 * MB
    job.finish()
    assert job.outcome.result["inference"] == inference
    assert any(worker.name.startswith("trainer") for worker in small.workers) == (inference == "sampled")


def test_a_pass_that_finds_no_room_ends_the_run_and_the_same_job_finishes_it(simulate, monkeypatch):
    job, _ = simulate(1, epochs=2)
    begin = Trainer.begin

    def without_room(trainer, step_range):
        if step_range.layerwise:
            raise NoRoom("The disk is full")
        return begin(trainer, step_range)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "begin", without_room)
        error = job.start().wait()
    assert isinstance(error, GaveUp) and error.resumable and "by sampling" not in job.notes
    assert job.start().ends_as_if_undisturbed() and job.redone() == 0
    assert job.outcome.result["inference"] == "layerwise"
