"""Clean up a column of classes or categories: find the words that mean "missing", and merge different spellings."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence

from raygnn.sources.tables.columns.values import MISSING, NUMBER
from raygnn.spec.errors import InputError, excerpt, listing
from raygnn.spec.tables import Files

_NAMES = ("Na", "nA", "Nan", "nat", "Nat", "NAT", "none", "NONE")
"""Spellings of the `MISSING` words that count as real values (`Na` is sodium), except in a column of numbers."""
_YES_OR_NO = {"true", "false", "yes", "no", "ok", "t", "f", "y", "n", "m"}
_REGIONS = {"eu", "emea", "apac", "latam"}
_DEGREES = {"low", "medium", "high", "mild", "moderate", "severe", "minor", "major", "some", "partial", "full", "basic"}
_LEAST_SHARE_OF_A_SPELLING = 0.1


def missing_markers(texts: Collection[str], spec: Files) -> tuple[set[str], set[str]]:
    """Return the texts that mark a missing value, and the ambiguous ones, which may also be real values.

    `NA` is ambiguous among codes such as `EU`, and `None` among words such as `Mild`.
    """
    if spec.na_values is not None:
        listed = {int_or_text(word) for word in spec.na_values}
        return {text for text in texts if int_or_text(text) in listed}, set()
    words = {text for text in texts if text.lower() in MISSING}
    others = [text for text in texts if text and text not in words]
    if not words or are_numbers(others):
        return words, set()
    lowered, doubtful = {text.lower() for text in others}, set()
    if not lowered <= _YES_OR_NO:
        is_codes = 2 * sum(len(text) == 2 for text in others) >= len(others) or lowered & _REGIONS
        doubtful |= {"NA" if any(map(str.isupper, others)) else "na"} if is_codes else set()
        doubtful |= {"None"} if lowered & _DEGREES or any(text[0].isupper() for text in others) else set()
    return words - doubtful - {*_NAMES}, words & doubtful


def are_numbers(texts: Iterable[str]) -> bool:
    return all(re.fullmatch(NUMBER, text.lower()) for text in texts)


def categories_of(counts: Mapping[str, int], spec: Files, where: str, trained: Sequence[str] | None) -> dict[str, str]:
    """Map each text that is not a missing value to its category.

    `counts` has the number of cells with each text, with the empty cells under "". `trained` are the categories of an
    already trained model, if there is one.

    An empty cell is encoded as all zeros, which differs from every category. So reading an ambiguous word as empty
    loses no information, unless the column has empty cells too.
    """
    empty, doubtful = missing_markers(counts, spec)
    is_a_degree = any(text.lower() in _DEGREES for text in counts)
    if "None" in doubtful and not is_a_degree and (empty or "" not in counts):
        empty.add("None")
    known = set(trained or ())
    kept = {text: count for text, count in counts.items() if text and (text in known or text not in empty)}
    if trained is None:
        return merged_spellings(kept, spec, where)
    alike = {} if spec.match_case else {folded(name): name for name in trained}
    return {text: text if text in known else alike.get(folded(text), text) for text in kept}


def merged_spellings(counts: Mapping[str, int], spec: Files, where: str) -> dict[str, str]:
    """Map each text to its most common spelling, among those that differ only in letter case or Unicode form.

    Short symbols such as `Co` and `CO` may really differ, so they are refused if both are common and `match_case` is
    unset.
    """
    if spec.match_case:
        return {text: text for text in counts}
    plain = {text: unicodedata.normalize("NFC", str(int_or_text(text))).strip() for text in counts}
    spellings = defaultdict[str, dict[str, int]](dict)
    for text, count in counts.items():
        each = spellings[folded(text)]
        each[plain[text]] = each.get(plain[text], 0) + count
    for name, each in sorted(spellings.items()):
        usual = sorted(text for text, n in each.items() if n >= _LEAST_SHARE_OF_A_SPELLING * sum(each.values()))
        is_symbol = len(name) == 1 or (len(name) == 2 and any(map(str.istitle, usual)))
        is_word = name in _YES_OR_NO and spellings.keys() <= _YES_OR_NO
        if spec.match_case is None and len(usual) > 1 and is_symbol and not is_word:
            raise InputError(
                f"{where} has both {usual[0]!r} and {usual[1]!r}. Give this table match_case: true if they differ, or "
                "match_case: false if they are the same"
            )
    chosen = {name: max(each, key=lambda text: (each[text], text)) for name, each in spellings.items()}
    return {text: chosen[folded(text)] for text in counts}


def describe_changes(counts: Collection[str], meant: Mapping[str, str]) -> str:
    """Return a sentence for the user on the texts that were read as empty or merged, or "" if there are none."""
    empty = [repr(excerpt(text)) for text in sorted(counts) if text and text not in meant]
    merged = [f"{excerpt(a)!r} as {excerpt(b)!r}" for a, b in sorted(meant.items()) if str(int_or_text(a)) != b != a]
    parts = [f"{listing(empty, 5)} as empty"] * bool(empty) + [listing(merged, 5)] * bool(merged)
    return f" Read {', and '.join(parts)}." if parts else ""


def folded(text: str) -> str:
    """Return the form in which spellings are compared: case-folded, Unicode-normalised and trimmed."""
    return unicodedata.normalize("NFC", unicodedata.normalize("NFKD", str(int_or_text(text))).casefold().strip())


def int_or_text(text: str) -> int | str:
    """Return the integer that a text such as `3` or `3.0` stands for. Other text, including `007`, is unchanged."""
    match = re.fullmatch(r"(0|-?[1-9]\d{0,17})(\.0*)?", text)
    return int(match[1]) if match else text
