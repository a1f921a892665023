"""A run's copies of the text models that encoded its features, so that it predicts wherever it is taken."""

from dataclasses import replace
from pathlib import Path

from raygnn.graph.format.schema import FeatureGroup
from raygnn.sources.text.models import files_of, local_folder
from raygnn.sources.trained import TrainedGraph
from raygnn.spec.inputs import tables_of
from raygnn.spec.job import JobSpec
from raygnn.storage import atomic
from raygnn.storage.cache_folder import cache_folder
from raygnn.storage.folders import Folder

_TEXT = "text"


def text_model_files(graph: TrainedGraph, spec: JobSpec) -> dict[str, Path]:
    """Return the files to copy into `model/`, by name.

    A cached store may name another folder for the same model than the job does. A job on a ready-made store may not
    have the models at all.
    """
    tables = tables_of(spec.graph, spec.task)
    named = [item.model for _, table in tables for item in getattr(table, "features", None) or () if item.model]
    groups = [*graph.features.values(), *(columns.features for _, columns in graph.edges)]
    encoders = {group.encoder for each in groups for group in each if group.encoder and group.encoder.model}
    files = dict[str, Path]()
    for encoder in encoders:
        folders = (local_folder(replace(encoder, model=model)) for model in (encoder.model, *named))
        if folder := next(filter(None, folders), None):
            files |= {f"{_TEXT}/{encoder.digest}/{name}": file for name, file in files_of(folder).items()}
    return files


def with_saved_text_models(graph: TrainedGraph, model: Folder) -> TrainedGraph:
    """Point each text encoder whose own model this machine lacks to the copy in the run's folder `model`."""

    def pointed(group: FeatureGroup) -> FeatureGroup:
        encoder = group.encoder
        if encoder is None or not encoder.digest.isalnum() or local_folder(encoder):
            return group
        copy = _on_disk(model / _TEXT / encoder.digest, encoder.digest)
        return replace(group, encoder=replace(encoder, model=str(copy))) if copy.is_dir() else group

    return replace(
        graph,
        features={name: list(map(pointed, groups)) for name, groups in graph.features.items()},
        edges=[(name, replace(each, features=list(map(pointed, each.features)))) for name, each in graph.edges],
    )


def _on_disk(copy: Folder, digest: str) -> Path:
    if isinstance(copy.location, Path):
        return copy.location.resolve()
    kept = cache_folder() / _TEXT / digest
    with copy.first_contact():
        names = set() if kept.is_dir() and (kept / "complete").exists() else copy.sizes().keys()
        with copy.fetched(names) as local:
            for name in names:
                atomic.move(local / name, kept / name)
        if names:
            (kept / "complete").touch()
    return kept
