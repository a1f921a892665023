from raygnn.planning.memory.pressure import KillAlarm, Reading


def alarms(*available, period_s=1):
    """Return those of a node's readings, in thousandths of its memory, at which it is time to save."""
    alarm = KillAlarm()
    return [left for at, left in enumerate(available) if alarm.sounds(Reading(at * period_s, 1000, left, 0, 0))]


def test_a_job_saves_whenever_the_room_before_a_kill_has_halved():
    assert alarms(*range(100, -20, -1)) == [29, 14, 6, 2]


def test_memory_that_swings_sounds_the_alarm_again_only_after_a_calm():
    assert alarms(*[500, 20] * 200) == [20]
    assert alarms(*[500, 20] * 2, period_s=61) == [20, 20]
