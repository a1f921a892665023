"""Descriptions of a hypothetical cluster and graph, which `raygnn plan` takes in place of real ones."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from raygnn.spec.fields import AtMost, Count, Number, Positive, Section, Whole, checked_size

MOST_NODES = 10_000
_MULTIPLES = {"k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}


def _large_number(value: Any) -> Any:
    """Read `111M` and `1.6B`."""
    match = re.fullmatch(r"(\d{1,18}(?:\.\d*)?)\s*([kmbt])", value.strip().lower()) if isinstance(value, str) else None
    return round(float(match[1]) * _MULTIPLES[match[2]]) if match else value


_Size = Annotated[str, AfterValidator(checked_size)]
_Large = Annotated[int, BeforeValidator(_large_number), Field(ge=1, lt=2**53)]


class NodeGroup(Section):
    """A group of `count` identical machines in a hypothetical cluster."""

    memory: _Size
    count: Annotated[Positive, AtMost(MOST_NODES)] = 1
    cpus: Annotated[Number, Field(ge=0), AtMost(4096)] = 8
    gpus: Annotated[Whole, Field(ge=0, le=64)] = 0
    device_memory: _Size | None = None
    labels: dict[str, str] = {}


class GraphSize(Section):
    """The size of a hypothetical graph."""

    nodes: _Large
    edges: _Large
    features: Count
    classes: Count = 2
