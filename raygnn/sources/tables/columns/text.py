"""The encodings of a column that list no values: `words`, `text`, and hashed categories."""

from collections.abc import Iterable
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from raygnn.graph.dataflow.tasks import Task
from raygnn.graph.format.build_config import BuildConfig
from raygnn.graph.format.chunks import FeatureChunk
from raygnn.graph.format.schema import FeatureGroup, TextEncoder
from raygnn.sources.tables.columns.categories import folded
from raygnn.sources.tables.columns.values import MISSING, items_of
from raygnn.sources.tables.files.table import Table
from raygnn.sources.tables.parts.cells import is_text
from raygnn.sources.text import models
from raygnn.sources.text.hashing import hashed_categories, hashed_words
from raygnn.spec.errors import InputError, counted, excerpt
from raygnn.spec.tables import EdgeTable, Feature, Files

_WIDTH, _WIDTH_ON_EDGES = 8192, 128  # The features of edges are stored dense.


def text_digests(features: Iterable[Feature], build_config: BuildConfig) -> list[str]:
    """Identify the text models that some features name, for a fingerprint. A trained model brings its own."""
    named = [] if build_config.node_features else [item for item in features if item.encoding == "text"]
    return [models.text_encoder(item.text_model).digest for item in named]


def hashed_group(file: Table, index: int, item: Feature, kind: str) -> FeatureGroup:
    """Return the group for a column whose `words`, or whose categories (`hashed`), are hashed."""
    name, width = file.names[index], item.width or (_WIDTH_ON_EDGES if isinstance(file.spec, EdgeTable) else _WIDTH)
    what = "words" if kind == "words" else "categories"
    file.notes.append(f"The {what} in {excerpt(name)!r} were hashed into {counted(width, 'feature')}.")
    return FeatureGroup(name, width, encoder=TextEncoder("words" if kind == "words" else "hashed"))


def text_group(file: Table, index: int, item: Feature) -> FeatureGroup:
    """Return the group for a column with `encoding: text` or `words`."""
    name, kind = file.names[index], file.types[index]
    if not (is_text(getattr(kind, "value_type", kind)) or pa.types.is_null(kind)):
        raise InputError(
            f"{file.origin}: column {excerpt(name)!r} is {kind}, and encoding: {item.encoding} is for text. Remove it"
        )
    if item.encoding == "words":
        return hashed_group(file, index, item, "words")
    encoder = models.text_encoder(item.text_model)
    (width,) = file.steps.map(
        "loading the text model", [Task(partial(models.width_of, encoder), models.needs_of(encoder))]
    )
    file.notes.append(f"The text in {excerpt(name)!r} became {counted(width, 'feature')}, by {encoder.model}.")
    return FeatureGroup(name, width, encoder=encoder)


def encode_text(group: FeatureGroup, values: pa.Array, separator: str | None, spec: Files) -> FeatureChunk:
    """Return the features of a group that has an `encoder`. An empty cell is all zeros."""
    assert group.encoder is not None
    missing = set(MISSING if spec.na_values is None else map(str.lower, spec.na_values))
    if group.encoder.kind == "hashed":

        def meaning(text: str) -> str:
            return "" if text.lower() in missing else text if spec.match_case else folded(text)

        return hashed_categories(*items_of(values, separator), meaning, (len(values), group.width))
    texts = pc.binary_join(values.cast(pa.list_(pa.string())), " ") if pa.types.is_nested(values.type) else values
    texts = pc.replace_substring(texts.cast(pa.string()), "\r\n", "\n")
    texts = pc.if_else(pc.is_in(pc.utf8_lower(texts), pa.array(["", *missing])), None, texts)
    if group.encoder.kind == "words":
        return hashed_words(texts, group.width)
    return models.embed(group.encoder, texts, group.width).astype(np.float64)
