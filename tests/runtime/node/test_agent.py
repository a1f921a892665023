"""A node agent's own loop, with readings that the test makes up and no Ray."""

import asyncio
import os
import socket
import subprocess
import sys
import tempfile
import time

import pytest

from raygnn.control.calls import Deadline
from raygnn.control.node_agent import AgentSettings
from raygnn.planning.memory.admission import StartRequest
from raygnn.planning.memory.footprint import Footprint
from raygnn.planning.memory.pressure import Reading
from raygnn.runtime.node.agent import Agent
from raygnn.runtime.node.ledger import Ledger
from raygnn.spec.errors import TimedOut
from raygnn.spec.units import GB, MB

NO_PROCESS = 2**22 + 1


@pytest.fixture(autouse=True)
def own_ledger(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


class FakeMachine:
    def __init__(self, available):
        self.available, self.swapped, self.swap_per_reading = available, 0, 0

    def __call__(self):
        self.swapped += self.swap_per_reading
        return Reading(time.monotonic(), 16 * GB, self.available, self.swapped, 0)


def agent(machine, names, wait_s=60, budget=64 * GB):
    requests = [StartRequest(name, "same", Footprint(GB, 100 * MB, 100 * MB)) for name in names]
    return Agent(AgentSettings("here", 64 * GB, budget, Deadline(wait_s, "the setting")), requests, machine)


async def is_waiting(entering):
    return not (await asyncio.wait([entering], timeout=0.3))[0]


def test_two_jobs_do_not_spend_the_same_free_memory():
    async def scenario():
        machine = FakeMachine(int(1.5 * GB))
        one, other = agent(machine, ["a"]), agent(machine, ["b"])
        assert await one.enter("a", NO_PROCESS) is None
        entering = asyncio.create_task(other.enter("b", NO_PROCESS))
        assert await is_waiting(entering)
        await one.settle("a", NO_PROCESS, GB, 100 * MB)
        assert await asyncio.wait_for(entering, 30) is None

    asyncio.run(scenario())


def test_a_dead_agents_promise_is_void(tmp_path):
    code = (
        "import sys, pathlib; from raygnn.runtime.node.ledger import Ledger;"
        "ledger = Ledger(pathlib.Path(sys.argv[1])); ledger.promise(7); print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", code, tmp_path], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as job:
        job.stdout.readline()
        with Ledger(tmp_path).turn() as promised:
            assert promised == 7
        job.kill()
    with Ledger(tmp_path).turn() as promised:
        assert (promised, list(tmp_path.iterdir())) == (0, [])


def test_swapping_holds_starts_back_and_is_reported():
    async def scenario():
        machine = FakeMachine(12 * GB)
        node_agent = agent(machine, ["a", "b"])
        await node_agent.enter("a", NO_PROCESS)
        machine.swap_per_reading = 100 * MB
        await asyncio.sleep(1.2)
        entering = asyncio.create_task(node_agent.enter("b", NO_PROCESS))
        assert await is_waiting(entering)
        assert "is swapping" in (await node_agent.report()).texts[0]
        machine.swap_per_reading = 0
        assert await asyncio.wait_for(entering, 30) is None

    asyncio.run(scenario())


def test_the_wait_for_memory_has_a_deadline():
    with pytest.raises(TimedOut, match=r"^Waited 0.2 s for memory to start a on node here, which has 200MB to spare"):
        asyncio.run(agent(FakeMachine(200 * MB), ["a"], wait_s=0.2).enter("a", NO_PROCESS))


def test_pressure_reaches_those_who_listen():
    async def scenario():
        machine = FakeMachine(12 * GB)
        node_agent = agent(machine, ["a"])
        await node_agent.enter("a", os.getpid())
        await node_agent.settle("a", os.getpid(), GB, 100 * MB)
        listening = asyncio.create_task(node_agent.back_pressure(0))
        assert await is_waiting(listening)
        machine.available = 100 * MB
        assert (await listening, await node_agent.back_pressure(1)) == (1, 2)
        assert "give up cache and prefetch" in (await node_agent.report()).texts[0]

    asyncio.run(scenario())


def test_an_agent_tells_which_others_it_cannot_reach():
    async def scenario():
        one, other = (agent(FakeMachine(12 * GB), []) for _ in range(2))
        port = await other.listen("127.0.0.1")
        assert await other.listen("127.0.0.1") == port
        with socket.socket() as closed:
            closed.bind(("127.0.0.1", 0))
            places = {"open": ("127.0.0.1", port), "closed": closed.getsockname()}
            assert await one.unreachable(places, 60) == ["closed"]

    asyncio.run(scenario())


def test_the_driver_hears_once_that_ray_is_about_to_kill():
    async def scenario():
        node_agent = agent(machine := FakeMachine(12 * GB), ["a"])
        await node_agent.enter("a", NO_PROCESS)
        machine.available = 100 * MB
        await node_agent.settle("a", NO_PROCESS, GB, 100 * MB)
        assert (await node_agent.report()).is_near_kill
        await node_agent.settle("a", NO_PROCESS, GB, 100 * MB)
        assert not (await node_agent.report()).is_near_kill

    asyncio.run(scenario())
