"""`Space`: the settings that a search varies, as Ray Tune's distributions by dotted key."""

import json
import math
import random
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from ray import tune
from ray.tune.search.sample import Categorical, Domain, Float, Integer, Quantized
from ray.tune.search.variant_generator import generate_variants, parse_spec_vars

from raygnn.spec.errors import InputError, excerpt, suggest

Params = dict[str, Any]
"""One trial's settings, as JSON values by dotted key."""

_GRID = "grid_search"
_LISTS = ("choice", _GRID)
_RANGES = {
    **dict.fromkeys(("uniform", "loguniform", "randint", "lograndint"), "[lower, upper]"),
    **dict.fromkeys(("quniform", "qloguniform", "qrandint", "qlograndint"), "[lower, upper, step]"),
}
_MOST_REPEATS = 1000


class Space:
    """A search space, checked as far as that is possible without the job."""

    def __init__(self, given: Mapping[str, Any], name: str) -> None:
        """`given` may have sections, as in `{"training": {"lr": ...}}`. `name` is what errors call it."""
        self.name = name
        self.values = _sections_first(dict(_flattened(given, name)))
        _, drawn, grids = parse_spec_vars(self.values)
        if not drawn and not grids:
            raise InputError(f"{name} has nothing to vary. Give a distribution, such as ray.tune.choice([64, 128])")
        for path, domain in (*drawn, *grids):
            if isinstance(domain, Categorical) and not len(domain.categories):
                raise InputError(f"{name}: {path[0]} has no values to choose from. List some")
            if isinstance(domain, Float | Integer) and not domain.lower < domain.upper:
                raise InputError(f"{name}: {path[0]} has the lower end {domain.lower}. Put it below {domain.upper}")
        self.grid_size = math.prod(len(domain.categories) for _, domain in grids) if grids else None
        """The number of points of the grid, if there is one."""
        domains = [domain for _, domain in (*drawn, *grids)]
        is_finite = all(isinstance(each, Categorical) and not _varies(list(each.categories)) for each in domains)
        self._size = math.prod(len(each.categories) for each in domains) if is_finite else math.inf

    @classmethod
    def from_file(cls, section: Mapping[str, Any]) -> "Space":
        """Read `tune.space`, in which `{loguniform: [a, b]}` stands for `ray.tune.loguniform(a, b)`."""
        return cls(dict(_distributions(section, "")), "tune.space")

    def description(self) -> dict[str, Any]:
        """Return JSON values that differ between two spaces."""
        return {key: json.loads(json.dumps(value, default=_described)) for key, value in self.values.items()}

    def draws(self, seed: int) -> Iterator[Params]:
        """Yield Tune's random search, over and over each point of the grid, without repeats.

        It ends once no new settings turn up.
        """
        generator, seen, repeats = np.random.default_rng(seed), set[str](), 0
        while repeats < _MOST_REPEATS and len(seen) < self._size:
            variants = generate_variants(self.values, random_state=generator)
            while (params := self._next(variants, generator)) is not None:
                repeats = repeats + 1 if (text := json.dumps(params)) in seen else 0
                if not repeats:
                    seen.add(text)
                    yield params

    def extremes(self) -> dict[str, list[Any]]:
        """Return, for each key, every listed value, or the least and the greatest that can be drawn."""
        found: dict[str, list[Any]] = {}
        for key, value in self.values.items():
            if isinstance(value, Categorical) or _is_grid(value):
                listed = value.categories if isinstance(value, Categorical) else value[_GRID]
                found[key] = [self._plain(key, each) for each in listed if not _varies(each)]
            elif isinstance(value, Float | Integer) and math.isfinite(value.upper - value.lower):
                found[key] = [self._plain(key, each) for each in _ends(value)]
        return found

    def params(self, suggested: Mapping[str, Any]) -> Params:
        """Return a searcher's suggestion, together with the space's constants."""
        return {key: self._plain(key, suggested.get(key, value)) for key, value in self.values.items()}

    def varied(self, params: Params) -> Params:
        """Return a trial's settings without the space's constants."""
        return {key: value for key, value in params.items() if _varies(self.values[key])}

    def lists_of_distributions(self) -> list[str]:
        """Return the keys whose value is a list with a distribution in it, as in `[tune.randint(5, 20), 10]`."""
        return [key for key, value in self.values.items() if isinstance(value, list | tuple) and _varies(value)]

    def _next(self, variants: Iterator[tuple[Any, Params]], generator: np.random.Generator) -> Params | None:
        try:
            with _seeded(int(generator.integers(2**32))):
                variant = next(variants, None)
        except Exception as error:
            raise InputError(f"{self.name}: nothing could be drawn from it: {error.__context__ or error}") from None
        return variant and self.params(variant[1])

    def _plain(self, key: str, value: Any) -> Any:
        try:
            return json.loads(json.dumps(value, default=_from_numpy, allow_nan=False))
        except (TypeError, ValueError):
            raise InputError(
                f"{self.name}: {key} has the value {excerpt(repr(value))}, which a job file could not hold. Give "
                "numbers, text, lists or dicts"
            ) from None


def _varies(value: Any) -> bool:
    _, drawn, grids = parse_spec_vars({"": value})
    return bool(drawn or grids)


def _is_grid(value: Any) -> bool:
    return isinstance(value, Mapping) and list(value) == [_GRID]


def _sections_first(values: dict[str, Any]) -> dict[str, Any]:
    """Put a section that is drawn whole before the keys within it, which it would otherwise replace."""
    outer = [key for key in values if any(other.startswith(f"{key}.") for other in values)]
    return {key: values[key] for key in sorted(outer, key=len)} | values


def _flattened(section: Mapping[str, Any], name: str, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in section.items():
        if _is_grid(value):
            if not isinstance(value[_GRID], Iterable):
                raise InputError(f"{name}: {prefix}{key}: {_GRID} takes a list of values, as in [64, 128]")
            yield f"{prefix}{key}", {_GRID: list(value[_GRID])}
        elif isinstance(value, Mapping) and value:
            yield from _flattened(value, name, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _distributions(section: Mapping[str, Any], prefix: str) -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        key = f"{prefix}{name}"
        if not isinstance(value, Mapping) or not value:
            hint = f" {suggest(str(name), [*_LISTS, *_RANGES])}" if prefix and isinstance(value, list) else ""
            raise InputError(
                f"tune.space.{key}: is no distribution. Write one like {{choice: [64, 128]}} or "
                f"{{loguniform: [0.001, 0.1]}}.{hint}"
            )
        if value.keys() & {*_LISTS, *_RANGES}:
            yield key, _distribution(f"tune.space.{key}", value)
        else:
            yield from _distributions(value, f"{key}.")


def _distribution(key: str, given: Mapping[str, Any]) -> Any:
    if len(given) > 1:
        raise InputError(f"{key}: has both {' and '.join(map(str, given))}. Keep one distribution")
    ((kind, values),) = given.items()
    if kind in _LISTS:
        if not isinstance(values, list):
            raise InputError(f"{key}: {kind} takes a list of values, as in [64, 128]")
        for each in (each for each in values if _varies(each)):  # Tune would run `eval`.
            raise InputError(f"{key}: {excerpt(each)} is not a plain value. Remove it")
        return getattr(tune, kind)(values)
    number = int if kind.endswith("int") else float
    try:
        if isinstance(values, list) and len(values) == _RANGES[kind].count(",") + 1:
            return getattr(tune, kind)(*(number(str(each)) for each in values))
        problem = ""
    except (ValueError, ArithmeticError) as error:
        problem = f" ({str(error).rstrip('.')})"
    raise InputError(f"{key}: {kind} takes {_RANGES[kind]}, not {excerpt(values)}{problem}")


def _ends(domain: Float | Integer) -> tuple[float, float]:
    if isinstance(sampler := domain.get_sampler(), Quantized) and sampler.q != 1:
        step = sampler.q
        return math.ceil(domain.lower / step - 1e-9) * step, math.floor(domain.upper / step + 1e-9) * step
    if isinstance(domain, Integer):
        return domain.lower, domain.upper - 1
    inward = (domain.upper - domain.lower) * 1e-9  # Neither end is ever drawn, so `uniform(0, 1)` suits dropout.
    return domain.lower + inward, domain.upper - inward


def _from_numpy(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        return value.tolist()
    raise TypeError


def _described(value: Any) -> Any:
    with suppress(TypeError):
        return _from_numpy(value)
    if isinstance(value, Categorical):
        return {"choice": value.categories}
    if isinstance(value, Float | Integer):
        sampler = value.get_sampler()
        step, inner = ([sampler.q], sampler.sampler) if isinstance(sampler, Quantized) else ([], sampler)
        spread = [getattr(inner, name) for name in ("mean", "sd") if hasattr(inner, name)]
        return {f"{type(value).__name__} {inner}".lower(): [*(spread or (value.lower, value.upper)), *step]}
    return "sample_from" if isinstance(value, Domain) else type(value).__name__


@contextmanager
def _seeded(seed: int) -> Iterator[None]:
    """Seed the global generators for the block, since the functions of `sample_from` draw from those."""
    python, numpy = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
