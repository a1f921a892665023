"""Reads a table's cells without building a graph."""

from contextlib import contextmanager

from raygnn.sources.tables.files.session import find_inputs, local_session
from raygnn.spec.tables import Files
from tests.support.tables import write


@contextmanager
def reader(folder, files=None, named=None, **keys):
    """Write the `files` to `folder`, and open that as a table. Without `named`, all its columns can be read."""
    write(folder, files or {})
    spec = Files(path=str(folder), **keys)
    with local_session() as session:
        yield session.open(spec, find_inputs(spec, "path"), named or ["id"], "path", all_columns=not named)


def read(*args, **keys):
    with reader(*args, **keys) as table:
        cells = table.load(table.used)
        return {table.names[at]: cells[f"c{at}"].to_pylist() for at in table.used}
