"""The store's files of seeds, labels and known links."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from raygnn.graph.build.columns.grouping import ranks
from raygnn.graph.build.columns.ordering import sorted_distinct
from raygnn.graph.build.columns.scans import Table, block_of, blocks_of, expanded, rows_per_block, scan
from raygnn.graph.build.files import StoreFile, npy_file
from raygnn.graph.build.numbering import Numbering
from raygnn.graph.build.targets.rows import TargetRows
from raygnn.graph.build.targets.splits import TEST, VAL
from raygnn.graph.compiled import id_dtype
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.pieces import Outputs
from raygnn.graph.dataflow.shuffle import Columns, Runs, run_of
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.dataflow.tasks import spans
from raygnn.graph.format import manifest
from raygnn.graph.format.chunks import Array
from raygnn.graph.format.manifest import SPLITS, Targets
from raygnn.graph.format.pairs import PairCoding

_GROUPING = "grouping the seeds by split"


def target_files(steps: Steps, rows: TargetRows, numbered: Sequence[Numbering]) -> tuple[Targets, dict[str, StoreFile]]:
    """Return the manifest's targets, and the files of each split's seeds and labels, with nodes as global ids."""
    targets, table, count = rows.targets, dict(rows.arrays), len(rows.split)
    seeds, edges = numbered[targets.node_type], targets.edges
    table["row"] = (
        ranks(steps, _GROUPING, table["row"]) if "row" in table else StoredArray.arange(count, id_dtype(count))
    )
    ids = [seeds.global_id] + ([numbered[edges.target_type].global_id] if edges else [])
    if rows.are_the_nodes:
        table["node"] = ids.pop()
    row_bytes = 32 + max(each.row_bytes for each in table.values())
    pieces = scan(steps, _GROUPING, table | {"split": rows.split}, row_bytes, _by_split, seeds.offsets, *ids)
    runs, counts = Runs(pieces), np.sum([piece["counts"] for piece in pieces], axis=0)
    splits = [{name: runs.select(at, at + 1).column(name) for name in table} for at in range(len(SPLITS))]
    files = {
        manifest.target_file(split, name): array
        for split, arrays in zip(SPLITS, splits, strict=True)
        for name, array in arrays.items()
    }
    if targets.holds_out_edges and edges:
        coding = PairCoding(edges.relation_count, len(numbered[edges.target_type].part))
        files[manifest.KNOWN_LINKS] = _known_links(steps, splits, coding, np.array(edges.symmetric))
        if rows.hard_negatives is not None:
            files[manifest.HARD_NEGATIVES] = _hard_negatives(steps, rows.hard_negatives, coding, seeds.global_id)
    targets = replace(targets, counts=dict(zip(SPLITS, counts.tolist(), strict=True)))
    return targets, {name: npy_file(array) for name, array in files.items()}


def _by_split(columns: Columns, offsets: list[int], *global_ids: StoredArray) -> Outputs:
    """Group a block's seeds by split, and count those of each partition. `global_ids` replace `node` and `target`."""
    for name, global_id in zip(("node", "target"), global_ids, strict=False):
        columns[name] = global_id.whole().take(columns[name])
    result = run_of(columns.pop("split"), len(SPLITS), columns)
    nodes = np.split(result["node"], result["bounds"][1:-1])
    return {**result, "counts": [np.diff(np.searchsorted(np.sort(each), offsets)).tolist() for each in nodes]}


def _known_links(steps: Steps, splits: Sequence[Table], coding: PairCoding, symmetric: np.ndarray) -> StoredArray:
    """Return the sorted keys of all links, both ways if they are symmetric. The last bit marks held-out ones."""
    table = {name: StoredArray.joined([each[name] for each in splits]) for name in ("node", "target", "relation")}
    flags = [StoredArray.full(len(each["node"]), at in (VAL, TEST), bool) for at, each in enumerate(splits)]
    table["held_out"], ways = StoredArray.joined(flags), 1 + int(symmetric.any())
    cuts = spans(len(table["node"]), rows_per_block(ways * len(table["node"])))
    blocks = [expanded(block_of(table, *each), partial(_link_keys, coding, symmetric), ways) for each in cuts]
    return sorted_distinct(steps, "sorting the known links", blocks)


def _link_keys(coding: PairCoding, symmetric: np.ndarray, columns: Columns) -> Columns:
    source, target, relation, held_out = (columns[name] for name in ("node", "target", "relation", "held_out"))
    keys = [2 * coding.key(source, target, relation) + held_out]
    if symmetric.any():
        keys.append((2 * coding.key(target, source, relation) + held_out)[symmetric[relation]])
    return {"key": np.concatenate(keys)}


def _hard_negatives(
    steps: Steps, pairs: tuple[Array, Array], coding: PairCoding, global_id: StoredArray
) -> StoredArray:
    table = {"source": StoredArray.of(pairs[0]), "target": StoredArray.of(pairs[1])}
    blocks = [block.map(partial(_pair_keys, coding, global_id), global_id.nbytes) for block in blocks_of(table)]
    return sorted_distinct(steps, "sorting the hard negatives", blocks)


def _pair_keys(coding: PairCoding, global_id: StoredArray, columns: Columns) -> Columns:
    return {"key": coding.key(global_id.whole().take(columns["source"]), columns["target"], 0)}
