import threading
import time
from types import SimpleNamespace

import pytest
import torch

from raygnn import RunError
from raygnn.spec.errors import StepOutOfOrder
from raygnn.training.data.feeder import Feeder
from raygnn.training.data.staging import Staging

AREAS = [Staging(torch.device("cpu")) for _ in range(2)]


class Loader:
    looks_ahead = False

    def announce(self, sampled):
        pass

    def forget_announced(self):
        pass

    def load(self, sampled, shard, staging):
        return SimpleNamespace(batch=SimpleNamespace(shard=shard), staging=staging)


def test_it_runs_ahead_by_a_bounded_number_of_shards():
    started = []
    wanted = (("step", shard) for shard in range(100))
    feeder = Feeder(
        wanted, lambda step, shard: started.append(shard) or (lambda: None), Loader(), AREAS, 3, 30, lambda: None
    )
    for shard in range(10):
        with feeder.take("step", shard) as loaded:
            deadline = time.monotonic() + 30
            while len(started) < shard + 5 and time.monotonic() < deadline:
                time.sleep(0.001)
            time.sleep(0.01)
            assert len(started) == shard + 2 + 3
            assert loaded.staging is AREAS[shard % 2]
    feeder.stop()


def test_a_batch_of_another_step_is_refused():
    feeder = Feeder(iter([("step", 0)]), lambda *_: lambda: None, Loader(), AREAS[:1], 1, 30, lambda: None)
    with pytest.raises(StepOutOfOrder, match="needs shard 0 of later, and got 0 of step"), feeder.take("later", 0):
        pass
    feeder.stop()


def test_a_sampler_that_never_answers_meets_the_deadline():
    release = threading.Event()
    feeder = Feeder(iter([("step", 4)]), lambda *_: release.wait, Loader(), AREAS[:1], 1, 0.05, lambda: None)
    with pytest.raises(RunError, match=r"Waited 0.05 s for .* shard 4"), feeder.take("step", 4):
        pass
    release.set()
