"""Tables that arrive in blocks, as a Ray Dataset's do. tests/cluster/test_datasets.py has real Datasets."""

import datetime
import decimal
import weakref

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raygnn.sources.tables.files import saved_table
from raygnn.sources.tables.files.saved_table import SavedTable
from raygnn.sources.tables.files.session import sorted_rows
from raygnn.spec.errors import GaveUp, InputError
from raygnn.storage.cache_folder import cache_folder

CELLS = {
    "id": [3, 1, 2, 1, None],
    "text": ["a", "", None, "bc", "é"],
    "flag": [True, None, False, True, False],
    "number": [0.5, None, -1.0, float("inf"), 2.0],
    "list": [[1.0, None], None, [], [2.0], [3.0, 4.0]],
    "record": [{"a": "x"}, None, {"a": None}, {"a": "y"}, {"a": ""}],
    "when": [datetime.datetime(2024, 1, day) for day in range(1, 6)],
    "price": [decimal.Decimal(f"{cents}.50") for cents in range(5)],
    "nothing": [None] * 5,
}
TABLE = pa.table(CELLS).append_column("map", pa.array([[("k", 1)], None, [], [], []], pa.map_(pa.string(), pa.int8())))


def rows(saved):
    return pq.read_table(saved.path).to_pylist()


def test_neither_rows_nor_fingerprint_depend_on_the_blocks_sizes(monkeypatch):
    whole = SavedTable([TABLE], "it")
    monkeypatch.setattr(saved_table, "_GROUP_BYTES", 1)
    pieces = SavedTable([TABLE[:1], pa.table({}), TABLE[1:4], TABLE[4:4], TABLE[4:]], "it")
    assert rows(whole) == rows(pieces) == TABLE.to_pylist() and whole.fingerprint == pieces.fingerprint
    assert SavedTable([TABLE[1:], TABLE[:1]], "it").fingerprint != whole.fingerprint


@pytest.mark.parametrize("name", [name for name in TABLE.column_names if name != "nothing"])
def test_every_column_counts_in_the_fingerprint(name):
    changed = TABLE.set_column(TABLE.column_names.index(name), name, TABLE[name].take([0, 1, 2, 3, 0]))
    assert SavedTable([changed], "it").fingerprint != SavedTable([TABLE], "it").fingerprint


def test_sorted_rows_do_not_depend_on_the_order_of_arrival():
    one, other = (SavedTable(blocks, "it", sorted_rows) for blocks in ([TABLE], [TABLE[3:], TABLE.take([2, 0, 1])]))
    assert rows(one) == rows(other) == TABLE.take([1, 3, 2, 0, 4]).to_pylist() and one.fingerprint == other.fingerprint


def test_blocks_get_common_types():
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((1, 2)))
    first = pa.table({"a": [1], "b": [None], "x": tensors, "kind": pa.array(["7"]).dictionary_encode()})
    saved = SavedTable([first, pa.table({"b": ["text"], "a": [0.5], "x": tensors})], "it")
    assert rows(saved) == [
        {"a": 1.0, "b": None, "x": [1, 1], "kind": "7"},
        {"a": 0.5, "b": "text", "x": [1, 1], "kind": None},
    ]
    assert pq.read_schema(saved.path).pandas_metadata["columns"] == [{"name": "kind", "pandas_type": "categorical"}]


def test_blocks_are_not_gathered_and_their_file_goes_with_the_table():
    def blocks():
        earlier = []
        for at in range(6):
            assert sum(each() is not None for each in earlier) <= 2
            earlier.append(weakref.ref(values := np.full(1000, at)))
            yield pa.table({"id": values})

    saved = SavedTable(blocks(), "it")
    path = saved.path
    assert list(path.parent.iterdir()) == [path] and len(rows(saved)) == 6000
    del saved
    assert not path.parent.exists()


def test_mistakes_are_named_and_leave_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for blocks, message in {(): "it has no rows", (1, "one"): "it has blocks that disagree.*Field id"}.items():
        with pytest.raises(InputError, match=message):
            SavedTable((pa.table({"id": [each]}) for each in blocks), "it")
    (cache_folder() / "drafts").rmdir()
    (cache_folder() / "drafts").touch()
    with pytest.raises(GaveUp, match="XDG_CACHE_HOME chooses another folder"):
        SavedTable([TABLE], "it")
