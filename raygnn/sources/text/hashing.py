"""The hashing trick, for the words of a text and for categories that are too many to list.

Saved models depend on every detail here, so a change needs a new `TextEncoder.kind`.
"""

import re
import unicodedata
from collections.abc import Callable, Collection, Iterable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash
from scipy.sparse import csr_array

_BETWEEN_WORDS = r"[^\pL\pM\pN]+"
# Thai, Lao, Myanmar, Khmer, kana, Han and Hangul, in which a run of letters is several words, or has endings joined on.
_UNSPACED = re.compile(
    "([\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uac00-\ud7a3\U00020000-\U000323af]+)"
)
_LETTERS_PER_WORD = 3  # in those scripts


def hashed_words(texts: pa.Array, width: int) -> csr_array:
    """Return a row of length 1 for each text, with equal values at its words' hashes. A text without words is zeros."""
    lists = pc.split_pattern_regex(pc.utf8_normalize(texts, "NFKC"), _BETWEEN_WORDS)
    row = np.repeat(np.arange(len(texts)), np.asarray(pc.list_value_length(lists).fill_null(0)))
    ones = _hashed(row, lists.flatten(), _terms, (len(texts), width))
    lengths = np.diff(ones.indptr)
    ones.data /= np.sqrt(np.repeat(lengths, lengths)).astype(np.float32)
    return ones


def hashed_categories(
    row: np.ndarray, texts: pa.Array, meaning: Callable[[str], str], shape: tuple[int, int]
) -> csr_array:
    """Set two ones in a `row` for each of `texts`, so that two categories hardly ever have both in common.

    `meaning` returns a text's category, or "" if it stands for none.
    """
    return _hashed(row, texts, lambda text: [f"{at}{name}" for name in [meaning(text)] if name for at in "01"], shape)


def mean_words(texts: Collection[str]) -> float:
    """Estimate how many words the texts have on average. One that has no letter, such as a time, has none."""

    def count(text: str) -> float:
        unspaced = sum(map(len, _UNSPACED.findall(text))) / _LETTERS_PER_WORD
        return unspaced + sum(any(map(str.isalpha, word)) for word in _UNSPACED.sub(" ", text).split())

    return sum(map(count, texts)) / max(1, len(texts))


def _terms(word: str) -> list[str]:
    """Return a word in lower case or, in a script without spaces, its letters and their pairs."""
    runs = _UNSPACED.split(unicodedata.normalize("NFC", word.casefold()))
    pairs = (run[at : at + size] for run in runs[1::2] for size in (1, 2) for at in range(len(run) - size + 1))
    return [*filter(None, runs[::2]), *pairs]


def _hashed(
    row: np.ndarray, texts: pa.Array, terms_of: Callable[[str], Iterable[str]], shape: tuple[int, int]
) -> csr_array:
    """Return a matrix with a one in each text's `row` for each of its terms. A text that repeats is hashed once."""
    coded = texts.fill_null("").dictionary_encode()
    columns = [
        [xxhash.xxh3_64_intdigest(term.encode()) % shape[1] for term in terms_of(text)]
        for text in coded.dictionary.to_pylist()
    ]
    indptr = np.cumsum([0, *map(len, columns)])
    indices = np.fromiter((column for each in columns for column in each), np.int64, indptr[-1])
    of_texts = csr_array((np.ones(len(indices), np.float32), indices, indptr), (len(columns), shape[1]))
    uses = csr_array((np.ones(len(row), np.float32), (row, coded.indices.to_numpy())), (shape[0], len(columns)))
    ones = uses @ of_texts
    ones.data[:] = 1
    ones.sort_indices()
    return ones
