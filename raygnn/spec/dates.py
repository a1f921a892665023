"""Parse dates in common written forms to Unix seconds. A date is in UTC unless it gives an offset."""

import re
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

YEAR_LAST = r"\d\d?(?:[/-]|\. ?)\d\d?(?:[/-]|\. ?)\d{4}|\d\d?/\d\d?/\d\d|\d\d\.\d\d\.\d\d"
"""Matches dates such as 01/02/2024, which may have either the day or the month first."""

_MONTH, _NTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}", r"\d\d?(?:st|nd|rd|th)?"
_DAY = (
    rf"(?i)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? )?(?P<day>\d{{4}}[./-]\d\d?[./-]\d\d?|{YEAR_LAST}"
    rf"|{_NTH}[ ./-]*{_MONTH}[ ,./-]*(?:\d{{4}}|\d\d)|{_MONTH}[ ./-]+{_NTH}[ ,./-]+\d{{4}}"
    rf"|\d{{4}}[ ./-]{_MONTH}[ ./-]\d\d?|\d{{4}}-\d\d$|\d{{8}})"
)
_CLOCK = (
    r"(?:(?:[T_:]|,? +(?:at )?)(?P<hour>[01]?\d|2[0-3])(?::?(?P<minute>[0-5]\d)(?::?(?P<second>[0-5]\d)"
    r"(?:[.,](?P<micro>\d{1,6})\d*)?)?)?[^\w+-]?(?:(?P<half>[ap])\.?m\.?)? ?(?:Z|UTC|GMT)? ?"
    r"(?:(?P<sign>[+-])(?P<zone_hour>\d\d?)(?::?(?P<zone_minute>\d\d))?)?)? ?(?:Z|UTC|GMT)?$"
)
_PLAIN_FORMATS = ("%Y %m %d", "%d %b %Y", "%d %b %y", "%b %d %Y", "%Y %b %d", "%Y %m", "%Y%m%d")
_FORMATS = {"day_first": ("%d %m %Y", "%d %m %y"), "month_first": ("%m %d %Y", "%m %d %y")}
ORDERS = tuple(_FORMATS)


def parse_dates(texts: pa.Array, order: Callable[[], str]) -> np.ndarray:
    """Return Unix seconds, with NaN for text that is not a date.

    `order` returns `day_first` or `month_first`. It is called only if some date has its year last.
    """
    for zone in (None, "UTC"):
        with suppress(pa.ArrowInvalid):
            return timestamps_as_seconds(texts.cast(pa.timestamp("us", zone)))
    found = pc.extract_regex(texts, _DAY + _CLOCK)
    parts = {field.name: each.fill_null("") for field, each in zip(found.type, found.flatten(), strict=True)}
    days = parts["day"].dictionary_encode()
    written = days.dictionary.to_pylist()
    chosen = order() if any(re.fullmatch(YEAR_LAST, day) for day in written) else ORDERS[0]
    midnight = np.array([start_of_day(day, chosen) for day in written], np.float64)[days.indices.to_numpy()]
    parts["micro"] = pc.utf8_rpad(parts["micro"], 6, "0")
    hour, minute, second, micro, zone_hour, zone_minute = (
        pc.utf8_lpad(parts[name], 1, "0").cast(pa.int64()).to_numpy()
        for name in ("hour", "minute", "second", "micro", "zone_hour", "zone_minute")
    )
    is_am, is_pm = (np.asarray(pc.equal(pc.ascii_lower(parts["half"]), half)) for half in "ap")
    hour = np.where(is_am | is_pm, hour % 12 + 12 * is_pm, hour)
    offset = np.where(pc.equal(parts["sign"], "-"), -1, 1) * (60 * zone_hour + zone_minute)
    return np.asarray(((midnight + 60 * (60 * hour + minute - offset) + second) * 1e6 + micro) / 1e6)


def timestamps_as_seconds(values: pa.Array) -> np.ndarray:
    moments = values.cast(pa.timestamp("us", getattr(values.type, "tz", None)), safe=False)
    return np.asarray(moments.cast(pa.int64()).cast(pa.float64(), safe=False)) / 1e6


@lru_cache(2**16)
def start_of_day(day: str, order: str) -> float:
    """Return the Unix seconds of a date that has no time, or NaN."""
    words = " ".join(word[:3] if word.isalpha() else word for word in re.findall(rf"\d+|{_MONTH}", day.lower()))
    for form in _FORMATS[order] if re.fullmatch(YEAR_LAST, day) else _PLAIN_FORMATS:
        with suppress(ValueError):
            return datetime.strptime(words, form).replace(tzinfo=UTC).timestamp()
    return np.nan


def begins_with_a_date(text: str) -> bool:
    found = re.match(_DAY + r"(?![\d./-])", text)
    if found is None or found["day"].isdigit():
        return False
    return not all(np.isnan(start_of_day(found["day"], order)) for order in ORDERS)


def parse_date(text: str) -> float:
    """Return the Unix seconds of one date, or NaN. Raise `ValueError` if its day and month could be swapped."""
    texts = pa.array([text.strip()])
    readings = [parse_dates(texts, lambda: "day_first")[0], parse_dates(texts, lambda: "month_first")[0]]
    found = [float(each) for each in dict.fromkeys(readings) if not np.isnan(each)]
    if len(found) > 1 and not re.match(r"\s*\d+\.", text):
        days = " or ".join(datetime.fromtimestamp(each, UTC).date().isoformat() for each in found)
        raise ValueError(f"{text!r} may be {days}. Write it with the year first")
    return found[0] if found else np.nan
