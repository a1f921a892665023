import asyncio
from unittest import mock

import pytest

from raygnn.runtime.ray.dashboard.actor_log import ActorLog
from raygnn.runtime.ray.dashboard.task_bar import PercentTasks, TaskBar
from raygnn.sampling.schedule.steps import Step


def firsts(remote):
    return [call.args[0] for call in remote.call_args_list]


def test_the_task_bar_follows_the_steps_across_a_resumption_a_new_agent_and_an_early_stop(monkeypatch):
    monkeypatch.setattr("ray.wait", mock.Mock())
    bar, place, (first, other, replacement) = TaskBar(), object(), (mock.Mock() for _ in range(3))
    bar.offer(first, place)
    bar.offer(other, object())
    bar.record({"event": "resumed", "step": 100})
    bar.record({"event": "training_started", "steps": 1000})
    for step in (*range(101, 125), *range(101, 130)):  # with a rollback
        bar.record({"event": "step", "step": step})
    bar.offer(replacement, place)
    bar.record({"event": "trained", "step": 129})
    assert firsts(first.wait_for_percent.options().remote) == list(range(1, 101))
    assert firsts(first.reach_percent.remote) == [10, 11, 12] and not other.mock_calls
    assert firsts(replacement.wait_for_percent.options().remote) == list(range(13, 101))
    assert firsts(replacement.reach_percent.remote) == [100]


def test_a_percents_task_ends_once_it_is_reached():
    async def ended():
        actor = PercentTasks()
        tasks = [asyncio.create_task(actor.wait_for_percent(percent, None)) for percent in (1, 2, 3)]
        for percent in (0, 2, 1):
            await asyncio.sleep(0)
            await actor.reach_percent(percent)
        await asyncio.wait(tasks[:2], timeout=60)
        return [task.done() for task in tasks]

    assert asyncio.run(ended()) == [True, True, False]


def test_an_actors_log_sums_its_calls_and_tells_a_failure_once(capsys):
    log = ActorLog()
    for index in range(3):
        with pytest.raises(ValueError, match="no peer"), log.call("run", (Step("train", index, 4),)):
            raise ValueError("no peer")
    assert capsys.readouterr().err.count("run failed: no peer") == 1
    assert log.summary().startswith("Calls: run 3. Last asked for batch 3 of epoch 5. Memory: ")
    assert log.summary().startswith("Calls: none.")
