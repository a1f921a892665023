"""The interface that every source of graphs implements."""

from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, Protocol

from raygnn.graph.dataflow.steps import Steps
from raygnn.graph.format.chunks import GraphInput
from raygnn.spec.errors import InputError, suggest


class Source(Protocol):
    """A reader of one input graph, such as tables, arrays or a PyG object."""

    @property
    def has_relations(self) -> bool:
        """Whether the store depends on `graph.relations`, since the input gives a relation for each edge."""

    def fingerprint(self) -> Any:
        """Return values that change whenever the graph does, but not when its files are only moved.

        They are plain values and `InputFile`s. Runs record their hash, so they must stay the same for the same input in
        every release.
        """

    def open(self, steps: Steps) -> AbstractContextManager[GraphInput]:
        """Open the graph for a `with` block. Whatever must be read to describe it is read in `steps`."""


def require_file(path: Path, key: str) -> Path:
    """Return `path` if it is a readable file, and otherwise raise an `InputError` about the setting `key`."""
    if path.is_dir():
        raise InputError(f"{key}: {path} is a folder. Give one file")
    try:
        path.open("rb").close()
    except FileNotFoundError:
        beside = [entry.name for entry in path.parent.iterdir()] if path.parent.is_dir() else []
        hint = suggest(path.name, sorted(beside)) if beside else "Paths are relative to the job file."
        raise InputError(f"{key}: there is no file {path}. {hint}") from None
    except OSError as error:
        raise InputError(f"{key}: cannot read {path}: {error.strerror}") from None
    return path
