"""What the controller may assume of any executor. Each check takes one, and runs on Ray, locally and in simulation."""

from contextlib import closing

import numpy as np
import pytest

from raygnn.control.calls import Deadline, WorkerLost
from raygnn.control.executor import StartReport, gather, stop_and_wait
from raygnn.control.membership.launcher import Launcher, NodeRequest, Slot
from raygnn.control.membership.monitor import ClusterMonitor
from raygnn.control.node_agent import AgentSettings, NodeAgent
from raygnn.control.sharing.queue import JobQueue
from raygnn.control.workers import Partition, PartitionFactory, Store, StoreAccess, StoreFactory
from raygnn.embeddings.settings import LearnedSettings
from raygnn.planning.memory.admission import StartRequest
from raygnn.planning.memory.footprint import Footprint
from raygnn.spec.errors import CollectiveError, Fault, RunError
from raygnn.spec.units import GB, MB

PATIENCE = Deadline(120, None)


def launched(executor, factories):
    """Start workers on the driver's node. Return the launcher, and by name how each start went."""
    launcher = Launcher(executor, "contract", PATIENCE, print)
    starts = [StartRequest(name, name, Footprint.flat(200 * MB)) for name in factories]
    slots = [Slot(start, executor.home, start.name, {"CPU": 0, "GPU": 0, "memory": 200 * MB}) for start in starts]
    launcher.reserve(slots, {executor.home: NodeRequest(AgentSettings("here", 4 * GB, None, PATIENCE), 0)})
    for name, factory in factories.items():
        launcher.start(name, factory)
    outcomes = {}
    while launcher.starting:
        outcomes |= {outcome.name: outcome.result for outcome in launcher.poll(1)}
    return launcher, outcomes


def partition_of(store, location=None):
    access = StoreAccess(location or store.path, store.manifest, location is None, None, None, PATIENCE)
    return PartitionFactory(0, access, False, False, LearnedSettings([2], 0.1, 0, True))


def check_nodes(executor, store):
    home, *_ = nodes = ClusterMonitor(executor, None, PATIENCE, print).survey()
    assert home.id == executor.home and {node.id for node in nodes} == {node.id for node in executor.nodes()}
    assert 0 < home.free_memory <= home.memory and home.machine.available > 0 and home.cpus >= 1
    assert not executor.can_grow()
    began = executor.clock.now()
    executor.clock.sleep(0.01)
    assert executor.clock.now() >= began + 0.0099


def check_calls(executor, store):
    factories = {
        "store": StoreFactory(store.path, store.manifest, None, None, "node_classification"),
        "partition": partition_of(store),
    }
    launcher, outcomes = launched(executor, factories)
    with closing(launcher):
        assert all(isinstance(outcome, StartReport) for outcome in outcomes.values())
        reserved = {each.name: (each.node_id, each.amounts["memory"]) for each in executor.registry.reserved()}
        assert not executor.has_processes or reserved["contract store"] == (executor.home, 200 * MB)
        files, partition = launcher.workers["store"], launcher.workers["partition"]
        name, nodes, values = min(store.manifest.files), np.array([0, 1]), np.ones((2, 1, 2), np.float32)

        # Calls run in order, whether or not anyone waits for them.
        partition.call(Partition.write, 0, nodes, 5 * values)
        partition.call(Partition.write, 0, nodes, executor.share(7 * values))
        calls = [partition.call(Partition.read_best, 0, 0, 2), files.call(Store.read, name, 0)]
        (_, rows), block = gather(executor, calls, "answer", PATIENCE)
        assert rows.tolist() == [[7, 7]] * 2 and block.tobytes() == (store.path / name).read_bytes()
        assert executor.wait(calls) == executor.wait(calls, for_all=True) == calls
        assert [call.worker for call in calls] == ["partition", "store"]

        # One worker's answer can be another's argument, and so can its error.
        answer = launcher.links[executor.home].agent.call(NodeAgent.last_ended)
        assert files.call(Store.read, name, answer.as_argument()).result("send", PATIENCE).tobytes() == block.tobytes()
        refusal = partition.call(Partition.pull, 99, 0, {})
        for call in (refusal, files.call(Store.read, name, refusal.as_argument())):
            with pytest.raises(CollectiveError):
                call.result("answer", PATIENCE)
        with pytest.raises(RunError, match=r"(?s)failed:\nTraceback.*KeyError: 'no such file'"):
            files.call(Store.read, "no such file", 0).result("send", PATIENCE)

        # The agent answers as long as it lives, and a worker that is stopped is lost.
        link = launcher.links[executor.home]
        link.agent.call(NodeAgent.end_generation, 3).result("answer", PATIENCE)
        assert link.agent.call(NodeAgent.last_ended).result("answer", PATIENCE) == 3
        assert link.pending_report.result("answer", PATIENCE).lost_processes == []
        stop_and_wait(executor, [partition])
        with pytest.raises(WorkerLost, match="Lost partition"):
            partition.ping().result("answer", PATIENCE)
        files.ping().result("answer", PATIENCE)


def check_a_failed_start(executor, store):
    launcher, outcomes = launched(executor, {"partition": partition_of(store, store.path / "gone")})
    launcher.close()
    assert isinstance(error := outcomes["partition"], RunError) and not isinstance(error, Fault)
    assert "partition failed" in str(error)


def check_queue(executor, store):
    first, second = JobQueue(executor, "z, the first"), JobQueue(executor, "a second")
    assert (first.ahead(), second.ahead()) == ([], ["z, the first"])
    second.wait(is_running=True, can_be_passed=False)
    assert (first.ahead(), second.ahead()) == (["a second"], [])
    second.wait(is_running=True, can_be_passed=True)
    assert first.ahead() == []
    first.leave()
    second.leave()
    assert executor.registry.entries() == executor.registry.held_by_caller() == {}


CHECKS = [check_queue, check_nodes, check_calls, check_a_failed_start]
