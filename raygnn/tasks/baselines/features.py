"""The baseline that predicts a seed's label from its features alone, with no edges."""

from collections.abc import Iterator

import numpy as np

from raygnn.graph.compiled import mixed
from raygnn.graph.format.manifest import Manifest, target_file
from raygnn.sampling.kernels import derive_key, shuffled
from raygnn.storage.local_copy import LocalArrays
from raygnn.storage.npy import in_blocks, take_in_windows
from raygnn.tasks.base import Baseline, MetricInputs
from raygnn.tasks.baselines.feature_rows import Scaling, SeedFeatures
from raygnn.tasks.baselines.labels import Labels, joined
from raygnn.tasks.baselines.mlp import Examples, best_model

MOST_SCORED = 2**19
"""A split with more rows is scored on this many, chosen at random."""
_MOST_ROWS = {"train": 2**16, "val": 2**12}
_MOST_VALUES = {"train": 2**23, "val": 2**21}
_LEAST_ROWS = 64
_VALUES_AT_ONCE = 2**21


def features_alone(
    manifest: Manifest, files: LocalArrays, labels: Labels, seed: int, *, all_scores: bool
) -> Baseline | None:
    """Fit a model to a sample of the training rows. Return None if the seeds have no features.

    `all_scores` says whether a user's metric will read the scores.
    """
    features = SeedFeatures(manifest, files)
    if not features.exist:
        return None
    width = features.values_per_row + len(labels.mean)

    def sample(split: str) -> Examples:
        y, size = files.map(target_file(split, "y")), min(_MOST_ROWS[split], _MOST_VALUES[split] // width)
        rows, weight = _sample_rows(y, labels, max(size, _LEAST_ROWS), derive_key(seed, "baseline", split))
        return Examples(features.read(split, rows), take_in_windows(y, rows), weight)

    def scaled(examples: Examples) -> Examples:
        return Examples(scaling(examples.x), examples.y, examples.weight)

    train = sample("train")
    scaling = Scaling.fitted(train.x)
    train = scaled(train)
    model = best_model(train, scaled(sample("val")) if manifest.targets.size("val") else None, labels, derive_key(seed))

    def blocks(split: str, rows: np.ndarray) -> Iterator[MetricInputs]:
        for some in in_blocks(rows, max(1, _VALUES_AT_ONCE // (width + len(model.bias)))):
            y, out = (
                take_in_windows(files.map(target_file(split, "y")), some),
                model(scaling(features.read(split, some))),
            )
            yield labels.metric_inputs(y, labels.scores(out), all_scores=all_scores)

    def inputs(split: str) -> MetricInputs:
        rows = np.arange(min(size := manifest.targets.size(split), MOST_SCORED))
        if size > MOST_SCORED:
            rows = np.sort(shuffled(rows, size, derive_key(seed, "scored", split)))
        return joined(blocks(split, rows), len(rows))

    return inputs


def _sample_rows(y: np.ndarray, labels: Labels, size: int, key: int) -> tuple[np.ndarray, np.ndarray]:
    """Return about `size` rows, or all if there are no more, and weights that make them stand for all.

    Strata get equal shares, so a rare class keeps all its rows.
    """
    if len(y) <= size:
        return np.arange(len(y)), np.ones(len(y), np.float32)
    block, counts = max(1, _VALUES_AT_ONCE // 8 // y[0].size), np.zeros(len(labels.mean), np.int64)
    for some in in_blocks(y, block):
        counts += np.bincount(labels.strata(some), minlength=len(counts))
    ordered = np.sort(counts)
    each = np.max((size - (np.cumsum(ordered) - ordered)) / np.arange(len(counts), 0, -1))
    chances, rows, weights = np.minimum(1, each / np.maximum(counts, 1)), [], []
    for first, some in zip(range(0, len(y), block), in_blocks(y, block), strict=True):
        chance = chances[labels.strata(some)]
        taken = np.flatnonzero(mixed(key, first + np.arange(len(some))) >> 11 < chance * 2.0**53)
        rows.append(first + taken)
        weights.append(1 / chance[taken])
    weight = np.concatenate(weights)
    return np.concatenate(rows), (weight / weight.mean()).astype(np.float32)
