"""Seeded faults at any call. `make soak` runs many more seeds."""

import pytest

from raygnn.control.embeddings import LearnedTables
from raygnn.control.generation import Generation
from raygnn.control.survivors import Survivors
from raygnn.runs.progress_tracker import ProgressTracker
from raygnn.spec.errors import StepOutOfOrder
from tests.simulation.chaos import ODDS, run_seed

SEEDS = range(36)


def faults_of(seed, stores):
    print(f"Seed {seed}. To replay it: python -m tests.simulation.chaos {seed}")
    return list(run_seed(seed, stores).struck.elements())


def test_every_step_is_committed_once_and_the_result_is_that_of_no_faults(stores):
    assert [fault for seed in SEEDS[:8] for fault in faults_of(seed, stores)]


@pytest.mark.slow
def test_so_it_is_for_seeds_that_have_every_kind_of_fault(stores):
    struck = [fault for seed in SEEDS for fault in faults_of(seed, stores)]
    assert len(struck) >= 300 and set(struck) == set(ODDS)


@pytest.mark.slow
def test_a_seed_replays_exactly(stores):
    first, again, other = (run_seed(seed, stores).cluster.trace for seed in (3, 3, 4))
    assert first == again != other and len(first) > 500


def test_a_step_that_is_reported_twice_stops_the_run_and_its_checkpoint_still_resumes(simulate, monkeypatch):
    def reporting_step_7_twice(self, *args, run=Generation.run, **kwargs):
        for done in run(self, *args, **kwargs):
            yield done
            if job.events("step")[-1]["step"] == 7:
                yield done

    job, _ = simulate(1, 1, 1, epochs=12)
    job.behaviour.shard_s = 4  # So each range has one step.
    with monkeypatch.context() as patch:
        patch.setattr(Generation, "run", reporting_step_7_twice)
        error = job.start().wait()
    assert isinstance(error, StepOutOfOrder) and "about to commit step 7" in str(error) and not error.resumable
    assert [event["step"] for event in job.events("step")] == list(range(1, 8))
    assert [event["step"] for event in job.events("checkpoint")] == [5]
    assert job.start().ends_as_if_undisturbed()


def taking_all_survivors_as_level(most_advanced):
    def bug(self, steps):
        found = most_advanced(self, steps)
        return found and ([member for member, each in self._progress.items() if each], found[1])

    return bug


@pytest.mark.parametrize(
    ("owner", "method", "plant"),
    [
        (Survivors, "most_advanced", taking_all_survivors_as_level),
        (ProgressTracker, "catch_up", lambda catch_up: lambda self, steps, recent: catch_up(self, steps, recent[::-1])),
        (LearnedTables, "are_with", lambda are_with: lambda self, partitions: bool(self._partitions) or not self.exist),
    ],
    ids=[
        "a survivor one step behind keeps its state",
        "missed steps get the wrong losses",
        "lost embeddings stay lost",
    ],
)
def test_a_bug_that_is_planted_in_recovery_is_found(stores, monkeypatch, owner, method, plant):
    monkeypatch.setattr(owner, method, plant(getattr(owner, method)))
    with pytest.raises(AssertionError):
        for seed in SEEDS:
            run_seed(seed, stores)
