import itertools
import random

import pytest

from raygnn.planning.memory.admission import Admission, StartRequest, simulate_starts
from raygnn.planning.memory.footprint import Footprint, one_at_a_time
from raygnn.planning.memory.pressure import BackPressure, Reading, thrashing
from raygnn.spec.units import GB, MB


def footprint(peak, settled, known=True, waiting=10):
    return Footprint(peak, settled, settled, known, waiting)


def arrived(budget, *footprints, kind="same"):
    admission = Admission(budget)
    for index, each in enumerate(footprints):
        admission.expect(StartRequest(str(index), kind or str(index), each))
        admission.arrive(str(index), each.waiting)
    return admission


def random_footprints(draw, most):
    sizes = [(draw.randint(10, 300), draw.choice([0, 50, 1000])) for _ in range(draw.randint(1, most))]
    return [footprint(settled + draw.randint(0, spike), settled) for settled, spike in sizes]


@pytest.mark.parametrize("seed", range(30))
def test_the_chosen_order_needs_no_more_than_any_other(seed):
    footprints = random_footprints(random.Random(seed), 5)

    def needs(order):
        return max(
            sum(f.settled for f in order[:turn]) + order[turn].peak + sum(f.waiting for f in order[turn + 1 :])
            for turn in range(len(order))
        )

    assert one_at_a_time(footprints) == min(map(needs, itertools.permutations(footprints)))


@pytest.mark.parametrize("seed", range(300))
def test_no_order_of_events_passes_the_budget_or_deadlocks(seed):
    """Processes arrive, settle and are killed in a random order, under a budget that may be the least possible."""
    draw = random.Random(seed)
    footprints = {str(index): each for index, each in enumerate(random_footprints(draw, 10))}
    admission = Admission(one_at_a_time(footprints.values()) + draw.choice([0, 0, 300, 2000]))
    for name, each in footprints.items():
        admission.expect(StartRequest(name, name, each, start_s=draw.uniform(0.1, 10)))
    holds, kills = dict.fromkeys(footprints, 10), 3
    while len(admission.named("settled")) < len(footprints):
        for name in admission.admit():
            holds[name] = footprints[name].peak
        assert sum(holds.values()) <= admission.budget
        assert admission.shortfall() is None
        name = draw.choice(admission.named("expected", "starting"))  # With none of either, it is a deadlock.
        if name in admission.named("expected"):
            admission.arrive(name, 10)
        elif kills and draw.random() < 0.1:
            admission.killed(name, holds[name])
            holds[name], kills = 10, kills - 1
        else:
            admission.settle(name, footprints[name].peak, footprints[name].settled)
            holds[name] = footprints[name].settled


def test_as_many_start_as_fit_and_the_next_when_one_settles():
    admission = arrived(4000, *[footprint(1000, 100, waiting=60)] * 8)
    assert admission.admit() == ["0", "1", "2"]
    assert admission.admit() == []
    admission.settle("1", 1000, 100)
    assert admission.admit() == ["3"]
    requests = [StartRequest(str(index), "same", footprint(1000, 100, waiting=60)) for index in range(8)]
    assert list(map(len, simulate_starts(requests, 4000)[0])) == [3, 3, 2]


def test_a_long_start_goes_before_a_short_one():
    admission = Admission(1500)
    for name, start_s in (("short", 1), ("long", 9)):
        admission.expect(StartRequest(name, name, footprint(1000, 100), start_s))
        admission.arrive(name, 10)
    assert admission.admit() == ["long"]


def test_live_readings_count_beside_reservations():
    admission = arrived(10_000, *[footprint(1010, 100)] * 4)
    assert admission.admit(live_room=999) == []
    assert admission.admit(live_room=2500) == ["0", "1"]
    assert admission.admit(live_room=2500) == []  # The two have not taken their share yet.
    admission.observe({"0": 1010, "1": 1010})
    assert admission.admit(live_room=1000) == ["2"]
    admission.observe({"2": 7500})
    assert admission.admit() == []


def test_an_unknown_peak_starts_alone_and_informs_the_rest():
    admission = arrived(3000, *[footprint(100, 100, known=False)] * 5)
    assert admission.admit() == ["0"]
    assert admission.unspent == 3000 - 50
    admission.settle("0", 1000, 100)
    assert admission.admit() == ["1", "2"]


def test_a_measurement_can_show_that_the_rest_never_fit():
    admission = arrived(1100, *[footprint(100, 100, known=False)] * 3)
    admission.settle(*admission.admit(), 1000, 100)
    assert admission.admit() == []
    assert admission.shortfall().startswith("1, 2 cannot start")


def test_a_kill_raises_the_estimate_and_halves_the_starts():
    admission = arrived(4100, *[footprint(1000, 50)] * 4)
    assert len(admission.admit()) == 4
    for name in "0123":
        admission.killed(name, 900)
        admission.arrive(name, 10)
    assert admission.admit() == ["0"]
    assert admission.claimed > 1500


def reading(time_s, available=8 * GB, swapped=0, faults=0):
    return Reading(time_s, 16 * GB, available, swapped, faults)


def test_swapping_and_storms_of_faults_are_told_from_a_quiet_machine():
    assert thrashing(reading(0), reading(2, swapped=MB, faults=500)) is None
    assert "swapping 50.0MB a second" in thrashing(reading(0), reading(2, swapped=100 * MB))
    assert "5,000 major page faults" in thrashing(reading(0), reading(2, faults=10_000))


def test_back_pressure_comes_in_steps_that_get_time_to_work():
    back_pressure = BackPressure(budget=4 * GB)
    assert back_pressure.update(reading(0), 3 * GB) is None
    assert "of its 4.0GB" in back_pressure.update(reading(1), 5 * GB)
    assert back_pressure.update(reading(1.2), 5 * GB) is None
    assert "before Ray starts to kill" in back_pressure.update(reading(3, available=100 * MB), 3 * GB)
    assert (back_pressure.update(reading(9), 5 * GB), back_pressure.level) == (None, 2)
