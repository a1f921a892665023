"""The `Registry` of a Ray cluster: its placement groups, and the key-value store of its GCS."""

from collections import Counter, defaultdict

import ray
from ray.util.placement_group import get_current_placement_group, placement_group_table

from raygnn.control.registry import Reserved
from raygnn.runtime.ray import gcs, internals

_NAMESPACE, _PREFIX = "raygnn", "queue/1/"  # The number is the version of the entries' format.


class RayRegistry:
    """The `Registry` of the Ray cluster that this process is connected to."""

    def reserved(self) -> list[Reserved]:
        return [Reserved(*bundle) for bundle in gcs.ask(internals.granted_bundles)]

    def held_by_caller(self) -> dict[str, dict[str, float]]:
        """A caller whose placement group captures its children, as a Tune trial's does, has that whole group."""
        if not internals.is_worker():
            return {}
        context, group = ray.get_runtime_context(), get_current_placement_group()
        if group is None or not context.should_capture_child_tasks_in_placement_group:
            return {context.get_node_id(): context.get_assigned_resources()}
        table, held = gcs.ask(placement_group_table, group), defaultdict[str, Counter[str]](Counter)
        for index, node_id in table["bundles_to_node_id"].items():
            held[node_id].update(table["bundles"][index])
        return {node_id: dict(amounts) for node_id, amounts in held.items()}

    def entries(self) -> dict[str, str]:
        found = gcs.ask(internals.kv_read, _NAMESPACE, _PREFIX)
        return {key.removeprefix(_PREFIX): entry for key, entry in found.items()}

    def put(self, job: str, entry: str) -> None:
        gcs.ask(internals.kv_write, _NAMESPACE, _PREFIX + job, entry)

    def delete(self, job: str) -> None:
        gcs.ask(internals.kv_write, _NAMESPACE, _PREFIX + job, None)
