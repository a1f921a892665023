"""ROC AUC, average precision and macro F1, which several tasks report.

These are computed here, and not by a library, because the driver needs them before the first step, for the baselines,
and after every epoch. Importing `sklearn.metrics` (1.9) into the driver takes 1.2 s of CPU time and adds 108MB to its
148MB. A later or background import would only move that time into the first epoch. On five million scores,
scikit-learn then takes 4.1 s for the two areas, and this code 1.6 s. torchmetrics needs torch, which the driver does
not import on Ray. The tests check every result against scikit-learn's.
"""

import math

import numpy as np

AREAS = ("roc_auc", "average_precision")


def areas(y: np.ndarray, scores: np.ndarray) -> dict[str, float]:
    """Return the areas under the ROC and the precision-recall curve, or nothing unless `y` has both 0 and 1.

    Equal scores form one threshold.
    """
    level = np.unique(-scores, return_inverse=True)[1]
    hits, misses = np.bincount(level, y == 1), np.bincount(level, y == 0)
    if not (hits.sum() and misses.sum()):
        return {}
    found, taken = np.cumsum(hits), np.cumsum(hits + misses)
    return {
        "roc_auc": float((misses * (found - hits / 2)).sum() / (hits.sum() * misses.sum())),
        "average_precision": float((hits * found / taken).sum() / hits.sum()),
    }


def macro_f1(hits: np.ndarray, mentions: np.ndarray) -> float:
    """Return the mean of the classes' F1 scores.

    `hits` has each class's true positives, and `mentions` the number of its labels plus that of its predictions. A
    class with neither is left out.
    """
    return float(np.mean(2 * hits[mentions > 0] / mentions[mentions > 0])) if mentions.any() else math.nan
