"""Finds the classes that a job names, and the positive one of two."""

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


def positive_class(given: object, targets: Targets) -> int | None:
    """Return the index of `task.positive`, or None unless there are two classes.

    By default it is 1 or true, or a word like yes beside its opposite, or else the rarer in the training rows.
    Of equally common ones it is the second.
    """
    if targets.kind != "class" or len(targets.classes) != 2:
        if given is None:
            return None
        found = "rows have several labels" if targets.kind == "multilabel" else f"there are {len(targets.classes):,}"
        raise InputError(f"task.positive: is for two classes, and {found}: {listing(targets.classes)}. Remove it")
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
