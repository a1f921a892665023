"""The report's lines on nodes whose memory passed their plan."""

from typing import Any

from raygnn.reporting.record import Record
from raygnn.spec.errors import counted
from raygnn.spec.units import format_size

_MOST_NODES = 3


def memory_lines(record: Record) -> list[str]:
    """Return a line for each of the nodes that went furthest beyond their planned peak."""
    over = [node for node in _peaks(record) if node["measured_peak"] > node["planned_peak"]]
    over.sort(key=lambda node: node["planned_peak"] - node["measured_peak"])
    lines = [_line(record, node) for node in over[:_MOST_NODES]]
    if rest := over[_MOST_NODES:]:
        lines.append(f"Memory passed the plan on {counted(len(rest), 'more node')}.")
    return lines


def is_over_budget(record: Record) -> bool:
    return any(node["measured_peak"] > node["budget"] for node in _peaks(record))


def _peaks(record: Record) -> list[dict[str, Any]]:
    """Return `memory` of result.json, or the same from the events of a run that has not written it."""
    if "memory" in record.result:
        return list(record.result["memory"])
    readings = record.all("memory")
    plans = [node for event in record.all("planned") for node in event["nodes"]]
    return [
        {
            "node": node_id,
            "budget": latest["budget"],
            "planned_peak": max(plan["peak"] for plan in plans if plan["id"] == node_id),
            "measured_peak": max((each["nodes"].get(node_id, 0) for each in readings), default=0),
        }
        for node_id, latest in record.nodes.items()
    ]


def _line(record: Record, node: dict[str, Any]) -> str:
    measured, planned, budget = node["measured_peak"], node["planned_peak"], node["budget"]
    passed = [each["time"] for each in record.all("memory") if each["nodes"].get(node["node"], 0) > planned]
    when = ""
    if passed:
        steps = [step["step"] for step in record.steps if step["time"] <= passed[0]]
        when = f", first by step {steps[-1]:,}" if steps else ", first before any step had ended"
    line = (
        f"Memory passed the plan on node {record.node_name(node['node'])}{when}. "
        f"Its peak was {format_size(measured)}, and {format_size(planned)} was planned."
    )
    if measured <= budget:
        return f"{line} The budget is {format_size(budget)}."
    return f"{line} That is over the budget of {format_size(budget)}. Give the job more, or a smaller model or batch."
