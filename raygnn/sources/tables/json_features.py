"""Read node features from a JSON object, `{id: [indices of ones]}` or `{id: [values]}`, parsed as a stream."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.sparse import csr_array

from raygnn.graph.dataflow.tasks import Needs
from raygnn.graph.format.chunks import FeatureChunk
from raygnn.graph.format.schema import FeatureGroup
from raygnn.sources.tables.columns.features import rule_of
from raygnn.sources.tables.columns.id_text import without_zeros
from raygnn.sources.tables.features import FeaturePart, Keyed, check_one_entry_per_node
from raygnn.sources.tables.files.file import TableFile
from raygnn.sources.tables.files.json_object import SCHEMA, JsonObject
from raygnn.sources.tables.files.session import Inputs, TableSession
from raygnn.sources.tables.files.table import Table
from raygnn.sources.tables.files.text import unpacked
from raygnn.sources.tables.ids.node_ids import NodeIds
from raygnn.sources.tables.ids.repeats import Repeats
from raygnn.sources.tables.parts.cells import joined
from raygnn.sources.tables.parts.header import Header
from raygnn.sources.tables.parts.index import TextIndex
from raygnn.spec.errors import InputError, counted, excerpt
from raygnn.spec.tables import MOST_WIDTH, Feature, Files, NumberRules
from raygnn.spec.units import MB
from raygnn.storage.inputs.files import InputFile

_HEAD_BYTES = 2 * MB
_KEY, _NUMBERS = 0, 1


def is_json_table(inputs: Inputs) -> bool:
    """Return whether `.json` files are a table (JSON lines or an array of objects), not one object keyed by id."""
    assert isinstance(inputs, list)
    with inputs[0].open() as file, unpacked(file, str(inputs[0])) as stream:
        return (
            bool(re.search(rb"\A(\xef\xbb\xbf)?\s*\[|\}[ \t\r]*\n\s*\{", stream.read(_HEAD_BYTES))) or len(inputs) > 1
        )


def json_features(
    spec: Feature, given: InputFile, key: str, session: TableSession, nodes: NodeIds, defaults: NumberRules
) -> FeaturePart:
    """Read the file as a table of keys and lists, and match it to the nodes."""
    described = TableFile(given, str(given), JsonObject(str(given)), tuple(SCHEMA.names), tuple(SCHEMA.types))
    file = Table([described], Files(), (), session, all_columns=True)
    keys = partial(_keys, None if spec.match_case else nodes.index)
    blocks = [replace(each, needs=each.needs + Needs(nodes.index.nbytes)) for each in file.rows.blocks([_KEY], keys)]
    entries = NodeIds(file.steps, blocks, file.origin)
    if entries.index.may_repeat and (repeats := Repeats.find(file, entries.index, keys, _KEY, "first")).ids:
        raise InputError(
            f"{file.origin} repeats {counted(repeats.ids, 'id')}, such as {excerpt(entries.key_of(repeats.first))!r}. "
            "Keep one entry for each"
        )
    check_one_entry_per_node(nodes, entries, session.notes)
    are_indices, width, longest = _choose_encoding(file, spec, key)
    scale = "none" if are_indices or defaults.scale == "none" else "auto"
    return FeaturePart(
        file,
        [_NUMBERS],
        [FeatureGroup(Path(given.name).name, width, rule=rule_of(spec, NumberRules(), scale))],
        partial(_encode, are_indices, width),
        longest,
        Keyed(_KEY, keys, nodes.index),
        lambda node: f"{file.origin}, id {excerpt(nodes.key_of(node))!r}",
    )


def _keys(nodes: TextIndex | None, file: Header, batch: pa.Table) -> pa.Array:
    """Return the keys. With `nodes`, `2.0` is read as `2` unless a node has that very id."""
    keys = joined(batch[f"c{_KEY}"])
    if nodes is None or (tidy := without_zeros(keys)) is keys:
        return keys
    return pc.if_else(nodes.find(keys) < 0, tidy, keys)


def _encode(are_indices: bool, width: int, file: Header, batch: pa.Table) -> FeatureChunk:
    shape, lists = (len(batch), width), joined(batch[f"c{_NUMBERS}"])
    numbers = lists.flatten().to_numpy(zero_copy_only=False)
    if not are_indices:
        return np.where(abs(numbers) > np.finfo(np.float32).max, np.inf, numbers).reshape(shape)
    indptr = np.asarray(lists.offsets) - lists.offsets[0].as_py()
    ones = csr_array((np.ones(len(numbers), np.float32), numbers.astype(np.int32), indptr), shape)
    ones.sum_duplicates()
    return ones.minimum(1)


def _choose_encoding(file: Table, spec: Feature, key: str) -> tuple[bool, int, int]:
    """Return whether the lists are indices, the number of features, and the length of the longest list."""
    found = file.rows.query(
        file.used,
        "SELECT min(len(numbers)), arg_min(key, len(numbers)), max(len(numbers)), max(list_max(numbers)), "
        "min(key) FILTER (len(list_filter(numbers, lambda n: n IS NULL OR n < 0 OR n <> floor(n))) > 0) "
        f"FROM (SELECT c{_KEY} AS key, c{_NUMBERS} AS numbers FROM part)",
    )
    short, names, long, large, odd = (
        [each for each in column if each is not None] for column in zip(*found, strict=True)
    )
    shortest, short_id = min(zip(short, names, strict=True), key=lambda each: each[0])
    longest, largest, odd_id = max(long), max(large, default=0), min(odd, default=None)
    if longest == 0:
        raise InputError(f"{file.origin}: every list is empty. Leave the file out of the features")
    if spec.encoding == "auto" and odd_id is None and (shortest == longest or largest <= 1 < longest):
        raise InputError(
            f"{key}: the lists of whole numbers in {file.origin} could be values or the "
            "indices of ones. Add encoding: values or encoding: indices"
        )
    if spec.encoding == "values" or (spec.encoding == "auto" and odd_id is not None):
        if shortest != longest or spec.width not in (None, longest):
            raise InputError(
                f"{file.origin}, id {excerpt(short_id)!r}: {shortest} values, where {spec.width or longest} are "
                "expected. Give every id as many values, or only indices, which are whole numbers from 0"
            )
        return False, longest, longest
    if odd_id is not None:
        raise InputError(f"{file.origin}, id {excerpt(odd_id)!r}: indices must be whole numbers from 0")
    if largest >= (limit := spec.width or MOST_WIDTH):
        raise InputError(
            f"{key}: {file.origin} has the index {largest:.15g}, and the width is at most {limit:,}. Number the "
            "features from 0" + ", or raise width" * (largest < MOST_WIDTH)
        )
    return True, spec.width or int(largest) + 1, longest
