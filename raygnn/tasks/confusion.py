"""The confusion matrix that `result.json` records for a split. Its size is bounded, however many classes there are."""

from collections.abc import Sequence
from typing import Any

import numpy as np

MOST_CLASSES, MOST_MISTAKES = 50, 10


def confusion_matrix(y: np.ndarray, predicted: np.ndarray, classes: Sequence[Any]) -> dict[str, Any]:
    """Count the rows by label and prediction, both of which are indices into `classes`.

    A class that is neither a label nor a prediction is left out. Of the rest, the `MOST_CLASSES` commonest get a row
    and a column each, and the `others` share a last one. `mistakes` are the commonest among all classes.
    """
    labelled, called = (np.bincount(each, minlength=len(classes)) for each in (y, predicted))
    present = np.flatnonzero(labelled + called)
    shown = np.sort(present[np.lexsort((-called[present], -labelled[present]))[:MOST_CLASSES]])
    others = len(present) - len(shown)
    place, size = np.full(len(classes), len(shown)), len(shown) + (others > 0)
    place[shown] = np.arange(len(shown))
    counts = np.bincount(place[y] * size + place[predicted], minlength=size * size).reshape(size, size)
    pairs, times = np.unique((y.astype(np.int64) * len(classes) + predicted)[y != predicted], return_counts=True)
    return {
        "classes": [classes[at] for at in shown],
        "others": others,
        "counts": counts.tolist(),
        "mistakes": [
            [classes[pairs[at] // len(classes)], classes[pairs[at] % len(classes)], int(times[at])]
            for at in np.argsort(-times, kind="stable")[:MOST_MISTAKES]
        ],
    }
