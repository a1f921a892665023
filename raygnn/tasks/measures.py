"""ROC AUC, average precision and macro F1, which several tasks report.

These are computed here, and not by a library, because the driver needs them before the first step, for the baselines,
and after every epoch. Importing `sklearn.metrics` (1.9) into the driver takes 1.2 s of CPU time and adds 108MB to its
148MB. A later or background import would only move that time into the first epoch. On five million scores,
scikit-learn then takes 4.1 s for the two areas, and this code under half of that. torchmetrics needs torch, which the
driver does not import on Ray. The tests check every result against scikit-learn's.
"""

import math
from collections.abc import Callable

import numpy as np

AREAS = ("roc_auc", "average_precision")
_AT_ONCE = 2**16


def areas(y: np.ndarray, scores: np.ndarray) -> dict[str, float]:
    """Return the areas under the ROC and the precision-recall curve, or nothing unless `y` has both 0 and 1.

    Equal scores form one threshold. This takes about 20 bytes for each float32 score.
    """
    is_hit = y == 1
    if not 0 < (positives := np.count_nonzero(is_hit)) < len(y):
        return {}
    ordered, of_hits = np.negative(scores), np.negative(scores[is_hit])
    ordered.sort()
    of_hits.sort()
    is_last = np.ones(len(ordered), bool)
    is_last[:-1] = (ordered[:-1] != ordered[1:]) & ~np.isnan(ordered[:-1])
    terms = np.empty(np.count_nonzero(is_last))

    def total(term: Callable[[np.ndarray, np.ndarray, np.ndarray, np.ndarray], np.ndarray]) -> float:
        """Sum a term over the thresholds. It gets the hits and misses at each, and the hits and rows down to each."""
        filled, found, taken = 0, np.zeros(1, np.int64), np.zeros(1, np.int64)
        for start in range(0, len(ordered), _AT_ONCE):
            last = start + np.flatnonzero(is_last[start : start + _AT_ONCE])
            found = np.append(found[-1], np.searchsorted(of_hits, ordered[last], "right"))
            taken = np.append(taken[-1], last + 1)
            hits = np.diff(found).astype(np.float64)
            terms[filled : filled + len(last)] = term(hits, np.diff(taken) - hits, found[1:], taken[1:])
            filled += len(last)
        return float(terms.sum())

    pairs = float(positives) * float(len(y) - positives)
    return {
        "roc_auc": total(lambda hits, misses, found, _: misses * (found - hits / 2)) / pairs,
        "average_precision": total(lambda hits, _, found, taken: hits * found / taken) / int(positives),
    }


def macro_f1(hits: np.ndarray, mentions: np.ndarray) -> float:
    """Return the mean of the classes' F1 scores.

    `hits` has each class's true positives, and `mentions` the number of its labels plus that of its predictions. A
    class with neither is left out.
    """
    return float(np.mean(2 * hits[mentions > 0] / mentions[mentions > 0])) if mentions.any() else math.nan
