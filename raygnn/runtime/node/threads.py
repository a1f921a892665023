"""How much of this machine a build may use when it runs in the driver."""

from raygnn.graph.dataflow.runner import ThreadRunner
from raygnn.runtime.node import readings
from raygnn.spec.job import Resources
from raygnn.spec.units import parse_budget

_MOST_THREADS = 16  # Beyond this the disk and the GIL set the pace.


def thread_runner(resources: Resources) -> ThreadRunner:
    reading = readings.read_memory()
    memory = reading.available + readings.resident_bytes()
    if resources.memory_per_node is not None:
        memory = min(memory, parse_budget(resources.memory_per_node, reading.memory))
    return ThreadRunner(min(len(readings.usable_cores()), _MOST_THREADS), memory)
