"""`Stream`, which writes the top k links while later ones are computed."""

from contextlib import ExitStack

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raygnn.runs.predictions import stream


@pytest.mark.parametrize("seed", range(5))
def test_rows_are_written_once_and_in_order_before_the_end(tmp_path, monkeypatch, seed):
    """Two trainers' rows come out of turn, and some come again, as after a fault."""
    monkeypatch.setattr(stream, "chunk_rows", lambda values: 7)
    monkeypatch.setattr(stream, "CHUNKS_PER_FILE", 4)
    random, written = np.random.default_rng(seed), []

    def table(tags, values):
        written.extend(tags)
        return pa.table({"tag": tags, "value": values[:, 0]})

    (output := tmp_path / "output").mkdir()
    with ExitStack() as closing:
        rows = stream.Stream(table, tmp_path, closing)
        for first in range(0, 100, 10):
            for part in np.split(first + random.permutation(10), 2):
                part = np.append(part, random.integers(first + 1, size=2))
                rows.add(part, part, 0.5 * part[:, None])
            assert len(written) > first - 7
        assert sum(rows.write(output)) == 100
    assert len(list(output.iterdir())) == 4
    assert pq.read_table(output).to_pydict() == {"tag": list(range(100)), "value": list(np.arange(100) / 2)}
