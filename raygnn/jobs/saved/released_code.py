"""Compares the user's files with a run of raygnn 0.1, which recorded only `Job.code_fingerprint`.

That fingerprint hashes the modules whose functions were sent to the trainers. Only importing the files would show which
those are, so subsets of them are tried until one matches. Modules that held nothing but constants were never part of
the fingerprint.
"""

import importlib.util
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import combinations, islice, product
from math import prod
from typing import Any

import xxhash
import yaml

from raygnn.models.code.sources import ModuleSearch, Sources, file_of, installed_folder
from raygnn.models.user.errors import users_code
from raygnn.runs.folder.resuming import CODE
from raygnn.runs.folder.run_folder import MODEL, SPEC, WEIGHTS
from raygnn.spec.errors import InputError
from raygnn.spec.fields import given_location
from raygnn.storage import fingerprints
from raygnn.storage.folders import Location
from raygnn.storage.locations import open_folder

_MOST_CHOICES, _MOST_COMBINATIONS = 3_000, 200_000


class ReleasedCode:
    """The code fingerprint of a run of raygnn 0.1, and the search for sources that reproduce it."""

    def __init__(self, run: Location, result: Mapping[str, Any], module: str, *, is_trusted: bool) -> None:
        self._run, self._module, self._is_trusted = run, module, is_trusted
        self._recorded = result.get("identity", {}).get(CODE)

    def matches(self, sources: Sources, search: ModuleSearch) -> bool | None:
        """Tell whether the model's files are the ones that trained, or return None if that cannot be known.

        The fingerprint also covers the job's own loss and metrics, which `search` finds, and `training.init_from`.
        """
        models = _candidates(sources, self._module)
        if self._recorded in models:
            return True
        parts = [models, *self._other_parts(search)]
        for model, *others in islice(product(*parts), _MOST_COMBINATIONS if len(parts) > 1 else 0):
            if fingerprints.of_value([model, others]) == self._recorded:
                return True
        was_complete = max(map(len, parts)) < _MOST_CHOICES and 0 < prod(map(len, parts)) <= _MOST_COMBINATIONS
        return False if was_complete and self._recorded else None

    def _other_parts(self, search: ModuleSearch) -> Iterator[list[str]]:
        """Yield the possible hashes of each loss, metric and `init_from` model. The list is empty if none is known."""
        try:
            spec = yaml.safe_load(open_folder(self._run).read(SPEC))
            named = [spec["task"]["loss"] or "", *spec["task"]["metric"]]
            paths, earlier = dict.fromkeys(each for each in named if ":" in each), spec["training"]["init_from"]
        except (OSError, yaml.YAMLError, LookupError, TypeError):
            yield []
            return
        for module, _, name in (path.partition(":") for path in paths):
            sources = search.collect([module])
            if self._is_trusted and installed_folder(module) and module not in sources:
                with users_code("loss or metric"), suppress(ImportError):
                    importlib.import_module(module)
            yield _candidates(sources, module) if module in sources else _of_installed(module, name)
        if earlier is not None:
            try:
                yield [xxhash.xxh3_128_hexdigest((open_folder(given_location(earlier)) / MODEL).read(WEIGHTS))]
            except (OSError, InputError):
                yield []


def _candidates(sources: Sources, module: str) -> list[str]:
    """Return the fingerprints that `sources` could have had, one for each subset of modules.

    Most models use nearly all of their modules or nearly none, so those subsets come first.
    """
    texts = {name: _text(file.text) for name, file in sources.items()}
    with_code = sorted(text for text in texts.values() if "def " in text or "lambda" in text)
    sizes = sorted(range(len(with_code) + 1), key=lambda size: min(size, len(with_code) - size))
    choices = (used for size in sizes for used in combinations(with_code, size))
    # The module that an import path names may only re-export a class from another module.
    pairs = ((used, home) for used in choices for home in {*used, texts[module]} if used)
    alone = (((), home) for home in texts.values())
    return [fingerprints.of_value(pair) for pair in (*alone, *islice(pairs, _MOST_CHOICES))]


def _of_installed(module: str, name: str) -> list[str]:
    """Return the fingerprint of an installed function, in a list that is empty unless its module is imported."""
    function = vars(sys.modules.get(module, sys)).get(name)
    home = file_of(sys.modules.get(getattr(function, "__module__", "")))
    with suppress(OSError):
        return [fingerprints.of_value([[], _text(home.read_bytes())])] if home else []
    return []


def _text(source: bytes) -> str:
    """Decode a source file to the text that `inspect.getsource` would return."""
    with suppress(SyntaxError, ValueError):
        return importlib.util.decode_source(source).removesuffix("\n") + "\n"
    return ""
