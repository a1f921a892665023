"""Apply `graph.relations`: whether a table's relations are stored as one column, or as an edge type each."""

from collections.abc import Collection, Mapping, Sequence

from raygnn.graph.format.build_config import BuildConfig
from raygnn.graph.format.schema import EdgeName
from raygnn.spec.errors import InputError

MOST_AS_TYPES = 16


def tables_as_columns(
    tables: Mapping[EdgeName, Sequence[EdgeName]], to_reverse: Collection[EdgeName], build_config: BuildConfig
) -> set[EdgeName]:
    """Return the tables that get a relation column. `tables` has the relations of every edge table, by its name.

    A column is reversed as a whole. So one of `to_reverse` cannot have it if the input has only some of its reverses.
    """
    layout, trained = build_config.relations, build_config.relation_columns
    found = {
        table
        for table, names in tables.items()
        if names[0].table
        and (
            layout == "column" or (layout == "auto" and len(names) > MOST_AS_TYPES)
            if trained is None
            else table.relation in trained
        )
    }
    if not found.intersection(to_reverse):
        return found
    relations = {name for names in tables.values() for name in names}
    paired = relations & {name.reversed() for name in relations}
    paired |= {name for name in relations if name.reversed() in paired}
    for table in found.intersection(to_reverse):
        own = [name in paired for name in tables[table]]
        if not all(own) and (any(own) or table.reversed() in tables):
            if layout != "auto" or trained is not None:
                raise InputError(
                    f"graph.relations: the input has rev_ edges for only some relations of {table.relation}, and a "
                    "column is reversed as a whole. Leave those edges out, or train with graph.relations: types"
                )
            found.remove(table)
    return found
