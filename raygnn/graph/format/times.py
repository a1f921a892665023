"""How a store encodes timestamps: as float64 values that sort in the same order as the user's times.

Most times are stored as their own value, and dates as Unix seconds. Nanosecond dates and large integers have more
digits than a float64, so their integer bits are reinterpreted as floats. That keeps their order, which is enough, since
sampling only compares times. `elapsed` subtracts them.
"""

import numpy as np

from raygnn.graph.format.schema import TimeKind

MOST = 9 * 10**18
"""The largest magnitude of an integer time. The bits of much larger ones are not those of a finite float."""

_LEAST_NORMAL = 2**52  # The bits of the smallest normal float. A CPU may flush smaller ones to zero.
AS_BITS = ("int64", "date_ns")


def are_dates(kind: TimeKind | None) -> bool:
    return kind in ("date", "date_ns")


def encode(integers: np.ndarray) -> np.ndarray:
    """Return the stored form of `int64` times, or of `date_ns` ones as Unix nanoseconds. Beyond `MOST` it is NaN."""
    floats = (np.minimum(np.abs(integers), MOST).astype(np.int64) + _LEAST_NORMAL).view(np.float64)
    return np.where(np.abs(integers) > MOST, np.nan, np.where(integers < 0, -floats, floats))


def decode(times: np.ndarray, kind: TimeKind) -> np.ndarray:
    """Return stored times as the user had them: as integers, floats or `datetime64`."""
    if kind in AS_BITS:
        integers = (np.abs(times).view(np.int64) - _LEAST_NORMAL) * np.where(times < 0, -1, 1)
        return integers.astype("datetime64[ns]") if kind == "date_ns" else integers
    if kind == "date":
        return np.rint(times * 1e6).astype(np.int64).astype("datetime64[us]")
    return times.astype(np.int64) if kind == "integer" else times


def as_numbers(times: np.ndarray, kind: TimeKind) -> np.ndarray:
    """Return stored times as numbers, with dates as Unix seconds."""
    if kind not in AS_BITS:
        return times
    return decode(times, "int64") / 1e9 if kind == "date_ns" else decode(times, kind)


def elapsed(since: np.ndarray, until: np.ndarray, kind: TimeKind) -> np.ndarray:
    """Return the differences of stored times, with those of dates in seconds. Infinite times give infinity."""
    if kind not in AS_BITS:
        return np.asarray(until - since)
    # Two integers of 64 bits may be further apart than one holds, and as floats they would lose their last digits.
    (high, low), (first_high, first_low) = (np.divmod(decode(each, "int64"), 2**32) for each in (until, since))
    difference = ((high - first_high) * 2.0**32 + (low - first_low)) / (1e9 if kind == "date_ns" else 1)
    return np.where(np.isfinite(since) & np.isfinite(until), difference, np.inf)


def convert(times: np.ndarray, kind: TimeKind, wanted: TimeKind) -> np.ndarray:
    """Convert stored times from `kind` to `wanted`. Either both kinds are dates, or neither is."""
    if (kind in AS_BITS) == (wanted in AS_BITS):
        return times
    if kind in AS_BITS:
        return as_numbers(times, kind).astype(np.float64)
    unit = 1000 if kind == "date" else 1
    whole = np.clip(np.rint(times * 1e6) if kind == "date" else np.ceil(times), -MOST // unit, MOST // unit)
    return np.where(np.isfinite(times), encode(whole.astype(np.int64) * unit), times)
