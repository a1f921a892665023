"""The store's files of seeds, labels and known links."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from raygnn.graph.build.files import StoreFile, npy_file
from raygnn.graph.build.numbering import Numbering
from raygnn.graph.build.targets.rows import TargetRows
from raygnn.graph.build.targets.splits import TEST, VAL
from raygnn.graph.compiled import group_by, id_dtype
from raygnn.graph.dataflow.arrays import StoredArray
from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.format import manifest
from raygnn.graph.format.manifest import Targets
from raygnn.graph.format.pairs import PairCoding


def target_files(steps: Steps, rows: TargetRows, numbered: Sequence[Numbering]) -> tuple[Targets, dict[str, StoreFile]]:
    """Return the manifest's targets, and the files of each split's seeds and labels, with nodes as global ids."""
    targets, arrays, counts, files = rows.targets, dict(rows.arrays), {}, {}
    seeds = numbered[targets.node_type]
    part, global_id = seeds.part.read()[arrays["node"]], seeds.global_id.read()
    arrays["node"] = global_id[arrays["node"]]
    if targets.edges is not None:
        arrays["target"] = numbered[targets.edges.target_type].global_id.read()[arrays["target"]]
    row = np.argsort(np.argsort(arrays.pop("row"))) if "row" in arrays else np.arange(len(part))
    for split, members in zip(manifest.SPLITS, group_by(rows.split, len(manifest.SPLITS)), strict=True):
        files[manifest.target_file(split, "row")] = row[members].astype(id_dtype(len(part)))
        for name, values in arrays.items():
            files[manifest.target_file(split, name)] = values[members]
        counts[split] = np.bincount(part[members], minlength=len(seeds.input_ids)).tolist()
    if targets.holds_out_edges and (edges := targets.edges):
        source, target, relation = arrays["node"], arrays["target"], arrays["relation"]
        coding = PairCoding(len(edges.types), len(numbered[edges.target_type].part))
        held_out, back = np.isin(rows.split, (VAL, TEST)), np.array(edges.symmetric)[relation]
        keys = [2 * coding.key(source, target, relation) + held_out]
        keys += [(2 * coding.key(target, source, relation) + held_out)[back]]
        files[manifest.KNOWN_LINKS] = np.unique(np.concatenate(keys))
        if (hard := rows.hard_negatives) is not None:
            files[manifest.HARD_NEGATIVES] = np.unique(coding.key(global_id[hard.source], hard.target, 0))
    return replace(targets, counts=counts), {name: npy_file(StoredArray.of(each)) for name, each in files.items()}
