"""Match the class names in a job, as in `task.positive` and `task.class_weights`, to a store's classes."""

import unicodedata

from raygnn.graph.format.manifest import Targets
from raygnn.spec.errors import InputError, listing

_TRUTH = dict.fromkeys(("1", "1.0", "+1", "true", "t", "yes", "y", "pos", "positive", "+"), "true")
_TRUTH |= dict.fromkeys(("0", "0.0", "-1", "false", "f", "no", "n", "neg", "negative", "-"), "false")
_SWITCHES = {"on": "true", "off": "false"}


def find_class(name: object, targets: Targets, key: str) -> int:
    """Return a class's index. Letter case may differ, and true also stands for the words that YAML reads as true."""
    for form in (str, _folded, lambda each: (_TRUTH | _SWITCHES).get(_folded(each), _folded(each))):
        if len(found := [at for at, each in enumerate(targets.classes) if form(each) == form(name)]) == 1:
            return found[0]
    raise InputError(f"{key}: there is no class {name!r}. Choose from: {listing(targets.classes)}")


def given_weights(given: dict[str, float], targets: Targets) -> list[float]:
    """Return a weight for each class from `task.class_weights`. A class that is not named there gets 1."""
    weights = {find_class(name, targets, "task.class_weights"): weight for name, weight in given.items()}
    if len(weights) < len(given):
        raise InputError("task.class_weights: two of its names are the same class. Keep one")
    return [weights.get(at, 1.0) for at in range(len(targets.classes))]


def positive_class(given: object, targets: Targets) -> int:
    """Return the index of the positive one of two classes. `given` is `task.positive`.

    By default it is 1 or true, or a word like yes beside its opposite, or else the class that is rarer in the training
    rows. If both are equally common, it is the second.
    """
    if given is not None:
        return find_class(given, targets, "task.positive")
    meanings = [_TRUTH.get(_folded(each)) for each in targets.classes]
    is_one = [_folded(each) in ("1", "true") for each in targets.classes]
    if sum(is_one) == 1:
        return is_one.index(True)
    if set(meanings) == {"true", "false"}:
        return meanings.index("true")
    return 0 if targets.mean and targets.mean[0] < targets.mean[1] else 1


def _folded(name: object) -> str:
    return unicodedata.normalize("NFKC", str(name)).strip().casefold()
