"""Find the rows of a table that repeat an id, with a shuffle that brings the rows of each id together."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.pieces import Outputs, Piece
from raygnn.graph.dataflow.tasks import task
from raygnn.sources.tables.files.table import Table
from raygnn.sources.tables.parts.buckets import Bucket, Buckets, scattered
from raygnn.sources.tables.parts.cells import reading
from raygnn.sources.tables.parts.header import Header
from raygnn.sources.tables.parts.index import TextIndex
from raygnn.sources.tables.parts.sql import query

Keys = Callable[[Header, pa.Table], pa.Array]
"""Returns the text of each id in a batch of a table's rows."""
_MERGING = "merging repeated ids"


@dataclass(frozen=True)
class Repeats:
    """The ids that are in several rows. A *conflict* is one whose rows differ in a column in use."""

    ids: int
    rows: int
    """How many rows are too many."""
    first: int
    """The first row of such an id."""
    conflicts: int
    first_conflict: tuple[int, int]
    """The first and the last row of the first conflict."""
    pieces: list[Piece]

    @classmethod
    def find(cls, file: Table, index: TextIndex, keys: Keys, column: int, keep: str) -> "Repeats":
        """`index` has the `keys` of `column`. `keep` is `last` if that row of each id is to stay, and not the first."""
        firsts = np.array([part.first for part in file.rows.parts])
        arguments = index, keys, column, len(firsts)
        runs = file.rows.run(_MERGING, file.used, _by_id, *arguments, memory=index.nbytes, row_bytes=200)
        tasks = [task(4 * each.nbytes + 100 * each.rows, _merged, each, firsts, keep) for each in Buckets(runs)]
        pieces = file.steps.run(_MERGING, tasks)
        ids, rows, conflicts = (sum(piece[key] for piece in pieces) for key in ("ids", "rows", "conflicts"))
        first, conflict = (
            min((piece[key] for piece in pieces if piece[key]), default=(0, 0)) for key in ("first", "first_conflict")
        )
        return cls(ids, rows, first[0], conflicts, (conflict[0], conflict[1]), pieces)

    def kept(self, file: Table) -> list[StoredArray]:
        """Return the rows that stay of each part, for `Table.keep_only`."""
        buckets = Buckets(self.pieces)
        tasks = [task(32 * len(part), _kept, buckets[at], part.first) for at, part in enumerate(file.rows.parts)]
        return [piece["kept"] for piece in file.steps.run(_MERGING, tasks)]


def _by_id(file: Header, batch: pa.Table, index: TextIndex, keys: Keys, column: int, buckets: int) -> Outputs:
    """Summarise the part's rows of each id, which is named by its first row in the whole table."""
    cells = ", ".join(["first", *(name for name in batch.column_names if name not in ("row", f"c{column}"))])
    with reading(file.origin):
        summary = query(
            batch.append_column("first", pa.array(index.find(keys(file, batch)))),
            "SELECT first, max(row) AS last, count(*) AS count, min(cells) AS low, max(cells) AS high "
            f"FROM (SELECT first, row, hash({cells}) AS cells FROM part) GROUP BY first",
        )
    return scattered(summary, summary["first"].to_numpy() % buckets, buckets)


def _merged(bucket: Bucket, firsts: np.ndarray, keep: str) -> Outputs:
    merged = query(
        bucket.read(),
        "SELECT first, max(last), sum(count)::BIGINT, min(low) <> max(high) FROM part GROUP BY first ORDER BY first",
    )
    first, last, count, differ = (column.to_numpy() for column in merged.columns)
    kept, ends = last if keep == "last" else first, np.column_stack([first, last])
    return {
        **scattered(pa.table({"row": kept}), firsts.searchsorted(kept, "right") - 1, len(firsts)),
        "ids": int(np.count_nonzero(count > 1)),
        "rows": int(count.sum()) - len(count),
        "conflicts": int(np.count_nonzero(differ)),
        "first": ends[count > 1][:1].ravel().tolist(),
        "first_conflict": ends[differ][:1].ravel().tolist(),
    }


def _kept(bucket: Bucket, first: int) -> Outputs:
    rows = np.concatenate([np.empty(0, np.int64), *(table["row"].to_numpy() for table in bucket.tables())])
    return {"kept": np.sort(rows - first).astype(np.int32)}
