"""`NodeIds`: the ids of one node type, and their index."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.dataflow.tasks import Block
from raygnn.sources.tables.columns.id_text import cell_text, differ, without_zeros
from raygnn.sources.tables.parts.index import TextIndex

FEW = 0.5
"""Errors advise dropping rows only up to this share of a table."""
_TEXT_BYTES = 32


@dataclass(frozen=True)
class NodeIds:
    """Ids in the order of their rows. They are matched by their text, which is called their *key*."""

    steps: Steps
    blocks: Sequence[Block[pa.Array]]
    origin: str
    as_written: bool = False
    """Whether some ids look like `2.0`. Ids in other tables then keep such zeros when they are matched."""

    @classmethod
    def of(cls, steps: Steps, blocks: Sequence[Block[pa.Array]], origin: str) -> "NodeIds":
        """Take ids that have been read before, such as those of a store."""
        tasks = [block.task(_TEXT_BYTES * block.rows, _has_zeros) for block in blocks]
        return cls(steps, blocks, origin, any(steps.map("indexing the ids", tasks)))

    def __len__(self) -> int:
        return sum(block.rows for block in self.blocks)

    @property
    def keys(self) -> list[Block[pa.Array]]:
        return [block.map(cell_text, _TEXT_BYTES * block.rows) for block in self.blocks]

    @cached_property
    def index(self) -> TextIndex:
        return TextIndex.of(self.steps, self.keys)

    def key_of(self, row: int) -> str:
        """Return one row's key, for a message."""
        for block in self.keys:
            if row < block.rows:
                return self.steps.map("finding an id", [block.task(0, _key_at, row)])[0]
            row -= block.rows
        raise IndexError(row)

    def absent_from(self, others: "NodeIds") -> tuple[int, str]:
        """Return how many of these ids the others lack, and the first of them."""
        tasks = [block.task(others.index.nbytes + 16 * block.rows, _absent, others.index) for block in self.keys]
        found = [key_and_count for own in self.steps.map("matching the ids", tasks) for key_and_count in own]
        return sum(count for _, count in found), found[0][0] if found else ""


def _has_zeros(ids: Iterable[pa.Array]) -> bool:
    texts = (cell_text(each) for each in ids if not pa.types.is_integer(each.type))
    return any(differ(keys, without_zeros(keys)).any() for keys in texts)


def _key_at(keys: Iterable[pa.Array], row: int) -> str:
    return str(pa.chunked_array(keys)[row].as_py())


def _absent(keys: Iterable[pa.Array], index: TextIndex) -> list[tuple[str, int]]:
    lacking = ((each, np.flatnonzero(index.find(each) < 0)) for each in keys)
    return [(each[int(rows[0])].as_py(), len(rows)) for each, rows in lacking if len(rows)]
