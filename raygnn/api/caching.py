"""`raygnn cache list` and `raygnn cache prune`: show and remove the graph stores that jobs have cached."""

import time
from collections.abc import Iterator
from pathlib import Path

from raygnn.sources.stores.cache import CacheEntry, default_cache, list_cache
from raygnn.spec.errors import InputError
from raygnn.spec.fields import given_location
from raygnn.spec.units import format_size

_DAY_S = 86_400


def describe_cache(cache_dir: str | None) -> Iterator[str]:
    """Yield a line for each cached store, and one for their total size. None stands for the default folder."""
    cache = _folder(cache_dir)
    entries = list_cache(cache)
    yield from map(_line, entries)
    yield f"{format_size(sum(entry.size for entry in entries))} in {cache}"


def prune_cache(cache_dir: str | None, older_than_days: float) -> Iterator[str]:
    """Remove the stores that no job is using, and yield a line for each.

    Stores that were used in the last `older_than_days` days are kept.
    """
    if not older_than_days >= 0:
        raise InputError(f"--older-than: give a number of days from 0 up, not {older_than_days:g}")
    cache, freed = _folder(cache_dir), 0
    for entry in list_cache(cache):
        if not older_than_days or time.time() - entry.last_used > older_than_days * _DAY_S:
            is_removed = entry.remove()
            freed += entry.size * is_removed
            yield f"{'Removed' if is_removed else 'Kept   '}  {_line(entry)}"
    yield f"Freed {format_size(freed)} in {cache}"


def _line(entry: CacheEntry) -> str:
    used = "in use" if entry.in_use else time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.last_used))
    return f"{entry.path.name}  {format_size(entry.size):>8}  {used:<16}  {entry.content}"


def _folder(cache_dir: str | None) -> Path:
    if cache_dir is None:
        return default_cache()
    place = given_location(cache_dir, "--cache-dir")
    if not isinstance(place, Path):
        raise InputError(
            f"--cache-dir: {place} is in a bucket, where raygnn cannot tell which stores are in use. Give the bucket a "
            "lifecycle rule instead"
        )
    if not place.is_dir():
        raise InputError(f"--cache-dir: there is no folder {place}. Give the graph.cache_dir of your jobs")
    return place
