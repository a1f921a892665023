import itertools
import threading

import pytest

from raygnn.telemetry import metering
from raygnn.telemetry.metering import Meter, Phase, Usage


class Ticking(Meter):
    """A second passes whenever it looks at the clock."""

    def __init__(self, phase):
        self._now = itertools.count().__next__
        super().__init__(phase)


def test_phases_share_the_time_out_and_a_wait_goes_to_what_was_waited_for():
    with Ticking("driver") as meter:
        with Phase("forward"), Phase("exchange"):
            metering.count_call("messages", 1, 10)
        with Phase("waiting"):
            pass
        metering.blame([("gather", 0, 10), ("samples", 10, 21), ("fetch", 21, 24)], since=20)
        metering.count_helper(Usage({"fetch": 3}, {"sampling": 5}, {"edges": 7}, {("messages", 1): 4}))
    usage = meter.take()
    assert usage.seconds == pytest.approx({"driver": 3, "forward": 2, "exchange": 1, "samples": 0.25, "fetch": 0.75})
    assert (usage.background, usage.counts["edges"], usage.remote_bytes) == ({"fetch": 3, "sampling": 5}, 7, 14)
    assert meter.take() == Usage({"driver": 1})


def test_a_meter_hears_only_its_own_thread_and_block():
    with Meter("other") as meter:
        (thread := threading.Thread(target=lambda: metering.count(edges=1))).start()
        thread.join(30)
    metering.count(edges=1)
    assert meter.take().counts == {}


def test_a_failed_clock_does_not_hide_the_error():
    with pytest.raises(KeyError), Meter("other") as meter, Phase("forward"):
        meter._now = None
        raise KeyError
