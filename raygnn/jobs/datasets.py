"""Ray Datasets as a job's tables. `raygnn.sources` reads what this has saved, and so needs no Ray."""

from collections.abc import Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any

from raygnn.spec.errors import InputError
from raygnn.spec.fields import InMemory, Section, is_ray_dataset
from raygnn.spec.job import Resources

if TYPE_CHECKING:
    from raygnn.sources.tables.files.saved_table import SavedTable


class Datasets:
    """The Datasets that one job has executed. Each runs once, for however many tables it is given."""

    def __init__(self) -> None:
        self._saved: dict[int, tuple[Any, SavedTable]] = {}

    def read(self, resources: Resources, dataset: Any, key: str) -> "SavedTable":
        """Return a Dataset's rows. They are sorted if it has no order of its own, as after a join."""
        from raygnn.control.calls import Deadline
        from raygnn.runtime.ray import datasets, internals
        from raygnn.sources.tables.files.saved_table import SavedTable
        from raygnn.sources.tables.files.session import sorted_rows

        if id(dataset) not in self._saved:
            origin = f"the Ray Dataset of {key}"
            datasets.check_usable(dataset, origin)
            sort = None if internals.has_an_order(dataset) else sorted_rows
            deadline = Deadline(resources.start_timeout_s, "resources.start_timeout_s")
            with closing(datasets.blocks_of(dataset, origin, deadline)) as blocks:
                self._saved[id(dataset)] = dataset, SavedTable(blocks, origin, sort)
        return self._saved[id(dataset)][1]

    def close(self) -> None:
        """Delete the saved rows now, without waiting for the garbage collector."""
        while self._saved:
            _, (_, saved) = self._saved.popitem()
            saved.close()


def refuse_datasets(given: Any, key: str = "") -> None:
    """Raise `InputError` for a Dataset anywhere in a job that is to go to another process."""
    if is_ray_dataset(given.table if isinstance(given, InMemory) else given):
        raise InputError(
            f"{key or 'the job'}: a Ray Dataset belongs to this process, so a background run cannot read it. Use "
            "raygnn.train, or first make a store with raygnn.partition and give that as graph.store"
        )
    if isinstance(given, Mapping | Section | list | tuple):
        for name, value in enumerate(given) if isinstance(given, list | tuple) else dict(given).items():
            refuse_datasets(value, f"{key}.{name}" if key else str(name))
