"""The simulated executor. Partitions, samplers, loaders and the store are real; trainers and agents are not."""

from contextlib import contextmanager, nullcontext

from raygnn.control.executor import HeadLost, StartReport
from raygnn.control.node_agent import NodeAgent
from raygnn.control.registry import Reserved
from raygnn.control.workers import TrainerFactory
from raygnn.runtime.workers.classes import WORKER_CLASSES
from raygnn.runtime.workers.process import Process
from raygnn.sources.stores.request import BuildWorkers
from raygnn.spec.units import MB
from tests.simulation.agent import Agent
from tests.simulation.calls import Worker
from tests.simulation.trainer import Behaviour, Trainer


class SimulatedExecutor:
    """The `Executor` of one driver on a simulated cluster."""

    has_processes, kept = True, None

    def __init__(self, cluster, behaviour=None):
        self._cluster, self.clock, self.home = cluster, cluster.loop, cluster.nodes[0].id
        self.registry = Registry(cluster)
        self._behaviour, self._reservations, self._probes = behaviour or Behaviour(), [], {}

    def nodes(self):
        self._require_head()
        return [node.info for node in self._cluster.nodes if node.is_listed]

    def unreserved(self):
        self._require_head()
        return {node.id: self._cluster.free(node) for node in self._cluster.nodes if node.is_listed}

    def can_grow(self):
        return self._cluster.most_nodes is not None

    def probe(self, node, local_dir):
        (found,) = (each for each in self._cluster.nodes if each.id == node.id)
        task = self._process(f"a probe of node {node.name}", found, lambda worker: found.machine)
        self._probes[task.started] = task
        task.started._waiters.append(lambda: self._cluster.stop(task))
        return task.started

    def cancel(self, probe):
        self._cluster.stop(self._probes[probe])

    def reserve(self, name, bundles, selector):
        self._require_head()
        self._reservations.append(self._cluster.reserve(name, bundles, selector))
        return self._reservations[-1]

    def start_agent(self, placement, settings, expected):
        def construct(worker):
            worker.instance = Agent(self._cluster, worker.node, settings, expected)

        return self._placed(f"agent {placement.reservation.node.id}", placement, construct, is_concurrent=True)

    def start(self, factory, placement, ticket):
        def construct(worker):
            ticket.expected.result("answer", ticket.deadline)
            ticket.agent.call(NodeAgent.enter, ticket.name, worker.pid).result("admit it", ticket.deadline)
            started, is_trainer = self.clock.now(), isinstance(factory, TrainerFactory)
            self.clock.sleep(worker.node.slowness * self.clock.random.uniform(0.5, 1.5) * (4 if is_trainer else 1))
            self._cluster.reach(worker, "construct", "before")
            if is_trainer:
                worker.instance = Trainer(self._cluster, worker, factory.setup, self._behaviour)
                peak, settled = self._behaviour.peak_bytes, self._behaviour.settled_bytes
            else:
                worker.instance = WORKER_CLASSES[type(factory)](factory, _Process(worker.node.id, is_own=False))
                peak = settled = 60 * MB
            settling = ticket.agent.call(NodeAgent.settle, ticket.name, worker.pid, peak, settled)
            peak = settling.result("answer", ticket.deadline)
            return StartReport(worker.pid, [], started, self.clock.now() - started, peak, settled)

        worker = self._placed(ticket.name, placement, construct)
        return worker, worker.started

    def stop(self, worker):
        self._require_head()
        self._cluster.stop(worker)

    def wait(self, calls, timeout_s=0, *, for_all=False):
        if for_all:
            end = self.clock.now() + timeout_s
            for call in calls:
                self.clock.wait_for(lambda call=call: call.is_done, [call], end - self.clock.now())
        elif calls:
            self.clock.wait_for(lambda: any(call.is_done for call in calls), calls, timeout_s)
        return [call for call in calls if call.is_done]

    def share(self, value):
        return value

    def leftovers(self):
        return [each.name for each in self._reservations if each in self._cluster.reservations]

    def disconnect(self):
        """Release all the driver's reservations, as Ray does when a driver ends."""
        for reservation in self._reservations:
            reservation.release()

    def _require_head(self):
        if not self._cluster.has_head:
            raise HeadLost("Lost Ray's head")

    def _placed(self, name, placement, construct, **traits):
        reservation, bundle = placement.reservation, placement.reservation.bundles[placement.bundle]
        assert reservation in self._cluster.reservations, f"{name} was started in a reservation that is gone"
        assert all(amount <= bundle.get(kind, 0) for kind, amount in placement.resources.items())
        worker = self._process(name, reservation.node, construct, **traits)
        worker.reservation = reservation
        return worker

    def _process(self, name, node, construct, **traits):
        self._require_head()
        node.workers.append(worker := Worker(self._cluster, name, node, construct, **traits))
        if not node.is_listed:
            worker.declare_dead("Its node has died")
        return worker


class Registry:
    """One driver's `Registry`. A driver that has been killed leaves its entry behind."""

    def __init__(self, cluster):
        self._cluster, self.caller = cluster, {}
        """What is reserved for the driver's own process, by node id."""

    def reserved(self):
        granted = [each for each in self._cluster.reservations if each.node is not None]
        return [Reserved(each.name, each.node.id, bundle) for each in granted for bundle in each.bundles]

    def held_by_caller(self):
        return self.caller

    def entries(self):
        return dict(self._cluster.queue)

    def put(self, job, entry):
        self._cluster.queue[job] = entry

    def delete(self, job):
        if self._cluster.loop.process.is_alive:
            self._cluster.queue.pop(job, None)


class _Process(Process):
    def load_kernels(self):
        """Do nothing. The kernels are compiled when they are first used."""


class SimulatedBackend:
    """The `Backend` that connects a job to a `SimulatedExecutor`."""

    def __init__(self, executor, listener):
        self._executor, self._listener = executor, listener

    def limit(self, spec, say):
        return spec

    def store_workers(self):
        return BuildWorkers()

    def booting(self):
        return nullcontext()

    def expected_nodes(self):
        return None

    @contextmanager
    def connect(self, name, events, object_store=0):
        with events.also_to(self._listener):
            yield self._executor
