"""Export a run's events as Ray metrics, which Prometheus finds under `ray_raygnn_`."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from ray.util.metrics import Gauge

from raygnn.telemetry.events import Event, EventLog

_PERIOD_S = 2
GAUGES = {
    "step": ("Optimiser updates so far.", ()),
    "loss": ("The loss of the latest step.", ()),
    "validation": ("The metrics of the latest epoch.", ("metric",)),
    "seeds_per_second": ("Seeds processed per second, over all trainers.", ()),
    "phase_seconds": ("Seconds per step that each trainer spends in each phase.", ("trainer", "phase")),
    "traffic_bytes_per_second": ("Bytes per second sent between nodes.", ("kind",)),
    "cache_hit_ratio": ("The share of other nodes' feature rows that was found in the cache.", ()),
    "memory_bytes": ("The memory that the run's actors use on a node.", ("node",)),
    "memory_budget_bytes": ("The memory that the run's actors may use on a node.", ("node",)),
    "workers": ("Actors that are ready. Trainers count only while they train.", ("role",)),
    "lost_actors": ("Actors lost since the run started.", ()),
}
_Values = dict[tuple[str, ...], float]


class GaugeValues:
    """The latest value of each gauge, by its name and then by its tags' values, as computed from events.

    A gauge's dict is replaced as a whole, so another thread may read it.
    """

    def __init__(self) -> None:
        self.values: dict[str, _Values] = {name: {} for name in GAUGES} | {"lost_actors": {(): 0}}
        self._node_names: dict[str, str] = {}
        self._roles: dict[str, str] = {}
        self._trainers = 0

    def record(self, event: Event) -> None:
        values = self.values
        match event["event"]:
            case "step":
                values["step"], values["loss"] = {(): event["step"]}, {(): event["loss"]}
                if self._trainers != event["trainers"]:
                    self._trainers = event["trainers"]
                    self._count_workers()
            case "epoch":
                values["validation"] = {(name,): value for name, value in event["val"].items()}
            case "timing":
                self._record_timing(event)
            case "planned":
                self._node_names |= {node["id"]: node["name"] for node in event["nodes"]}
                values["memory_budget_bytes"] = {(node["name"],): node["budget"] for node in event["nodes"]}
                self._roles = {
                    name: role
                    for name, role in self._roles.items()
                    if any(name in node["actors"] for node in event["nodes"])
                }
                self._count_workers()
            case "memory":
                values["memory_bytes"] = {(self._node_names[node],): size for node, size in event["nodes"].items()}
            case "actor_ready":
                self._roles[event["name"]] = event["role"]
                self._count_workers()
            case "actor_lost":
                self._roles.pop(event["name"], None)
                values["lost_actors"] = {(): values["lost_actors"][()] + 1}
                self._count_workers()

    def _count_workers(self) -> None:
        ready = Counter(self._roles.values())
        ready["trainer"] = min(ready["trainer"], self._trainers)
        self.values["workers"] = {(role,): ready[role] for role in ("trainer", "sampler", "partition")}

    def _record_timing(self, event: Event) -> None:
        values, ranks, wall_s = self.values, event["ranks"], max(event["wall_s"], 1e-9)
        values["seeds_per_second"] = {(): event["seeds"] / wall_s}
        values["phase_seconds"] = {
            (rank["name"], phase): seconds / event["steps"]
            for rank in ranks
            for phase, seconds in rank["seconds"].items()
        }
        rates: _Values = dict.fromkeys(values["traffic_bytes_per_second"], 0)
        for route in event["traffic"]:
            rates[route["kind"],] = rates.get((route["kind"],), 0) + route["bytes"] / wall_s
        values["traffic_bytes_per_second"] = rates
        hits, misses = (sum(rank["counts"].get(key, 0) for rank in ranks) for key in ("cache_hits", "cache_misses"))
        values["cache_hit_ratio"] = {(): hits / (hits + misses)} if hits + misses else {}


@contextmanager
def exporting(run: str, events: EventLog) -> Iterator[None]:
    """Export metrics during the block, in a process that is connected to Ray.

    Ray forgets a gauge that is not set again, so a thread keeps setting them.
    """
    latest, ended = GaugeValues(), threading.Event()
    gauges = {name: Gauge(f"raygnn_{name}", text, ("run", *tags)) for name, (text, tags) in GAUGES.items()}

    def keep_setting() -> None:
        while not ended.wait(_PERIOD_S):
            for name, gauge in gauges.items():
                for tags, value in latest.values[name].items():
                    gauge.set(value, {"run": run, **dict(zip(GAUGES[name][1], tags, strict=True))})

    thread = threading.Thread(target=keep_setting, name="raygnn-metrics", daemon=True)
    thread.start()
    try:
        with events.also_to(latest.record):
            yield
    finally:
        ended.set()
        thread.join(_PERIOD_S)
