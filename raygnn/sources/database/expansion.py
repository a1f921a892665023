"""Write a database's tables as the node tables and edge tables of an ordinary job."""

from dataclasses import dataclass, field
from typing import Any

from raygnn.sources.database.keys import ForeignKey
from raygnn.sources.database.schema import Schema
from raygnn.sources.tables.files.session import NamedFile
from raygnn.spec.database import table_key
from raygnn.spec.errors import InputError
from raygnn.spec.graph import Graph
from raygnn.spec.tables import EdgeTable, NodeTable

ROW_NUMBER, CONSTANT = "(row)", "(constant)"
"""The id of a table that has no key, and the feature of one that would otherwise learn an embedding for each row."""
_TIME, _NO_LABEL = "(time)", "(no label)"
_OF_CELLS = {"decimal", "date_order", "na_values", "match_case", "scale", "missing", "unlabelled", "label_separator"}


class ExpandedGraph(Graph):
    """A `graph` section with `node_types` and `edge_types`, whose messages name the keys of `graph.database`."""

    def node_key(self, name: str) -> str:
        return table_key(name)

    def edge_key(self, name: str) -> str:
        return table_key(str(self.edge_tables[name].source_type), "foreign_keys")


def edge_name(table: str, columns: str) -> str:
    """Return the name of a foreign key's edges, which lead from a row to the one that it refers to."""
    return f"{table}_{columns.replace(',', '_')}"


@dataclass
class Expansion:
    """`graph` writes the files, and `files` then has them by the `path` of their sections."""

    schema: Schema
    files: dict[Any, NamedFile] = field(default_factory=dict)

    def graph(self) -> ExpandedGraph:
        tables, edges = self.schema.tables, dict[str, EdgeTable]()
        for link in self.schema.foreign_keys:
            for name, table in self._edges(link).items():
                if edges.setdefault(name, table) is not table:
                    raise InputError(
                        f"{table_key(link.table)}: two foreign keys give the edges {name}. Rename a column"
                    )
        nodes = {name: self._nodes(name) for name in tables.copies}
        values: dict[str, Any] = dict(tables.graph) | {"database": None, "node_types": nodes, "edge_types": edges}
        return ExpandedGraph.model_construct(**values)

    def _nodes(self, table: str) -> NodeTable:
        schema, copy, spec = self.schema, self.schema.tables.copies[table], self.schema.tables.specs[table]
        key, time, features = schema.keys[table], schema.times.get(table), schema.features[table]
        named = [
            *map(copy.index, [*spec.label, *(str(item.column) for item in features)]),
            *schema.split_columns(table),
        ]
        own_id = ROW_NUMBER if key is None else copy.names[key]
        cells = {own_id: self._id(table, "t")} | {copy.names[at]: f"c{at}" for at in named if at is not None}
        time_name = time and (_TIME if time.column is None or time.name in cells else time.name)
        cells |= {time_name: "time"} if time_name else {}
        is_referred_to = any(each.parent == table for each in schema.foreign_keys)
        if not features and (time or table == schema.target or not is_referred_to):
            cells[CONSTANT] = "1"
        rows = f"{schema.rows(table)} AS t" + (f" JOIN {time.sql} USING (row)" if time else "")
        origin = copy.origin + " (the rows in use)" * (schema.rows(table) != copy.sql)
        path = self._saved(cells, f"{rows} ORDER BY row", origin)
        values = {"missing": "mean"} | spec.model_dump(include=_OF_CELLS, exclude_none=True)
        values |= {"path": path, "id": own_id, "time": time_name, "label": spec.label or [_NO_LABEL]}
        labels = {name.strip().lower() for name in spec.label}
        for item in (item for item in features if str(item.column).lower() in labels):
            raise InputError(f"{table_key(table, 'features')}: the label {item.column!r} cannot also be one. Remove it")
        checked = NodeTable.model_validate(values | {"features": [CONSTANT] if CONSTANT in cells else features})
        return checked.model_copy(update={"label": spec.label})  # A feature of an unlabelled table may be `label`.

    def _edges(self, link: ForeignKey) -> dict[str, EdgeTable]:
        """Return the tables of a foreign key's edges. Each edge has the time of the row that holds the key.

        In a frozen database, a later seed still gets messages from the rows that it refers to, but sends none.
        """
        schema, time = self.schema, self.schema.times.get(link.table)
        columns = link.spelled(schema.tables, schema.keys)[0]
        name, parents = edge_name(link.table, columns), schema.tables.copies[link.parent].sql
        if link.parent in schema.times:
            early = f"FROM {schema.times[link.parent].sql} WHERE {schema.is_early(link.parent)}"
            parents = f"(FROM {parents} SEMI JOIN ({early}) USING (row))"
        rows = f"{link.sql} AS k JOIN {schema.tables.copies[link.table].sql} AS t USING (row)"
        rows += f" JOIN {time.sql} USING (row)" if time else ""
        rows += f" JOIN {parents} AS p ON parent = p.row"
        ends = [(link.table, self._id(link.table, "t")), (link.parent, self._id(link.parent, "p"))]

        def table(ends: list[tuple[str, str]], condition: str, *, reverse: bool) -> EdgeTable:
            cells = {"source": ends[0][1], "target": ends[1][1]} | ({"time": "time"} if time else {})
            path = self._saved(cells, f"{rows} WHERE {condition} ORDER BY t.row", f"{link.table}.{columns}")
            values = {"path": path, "source_type": ends[0][0], "target_type": ends[1][0], "reverse": reverse}
            return EdgeTable.model_validate(values | {"time": time and "time"})

        is_early = schema.is_early(link.table)
        if link.table != schema.target or is_early == "true":
            return {name: table(ends, is_early, reverse=True)}
        return {name: table(ends, is_early, reverse=False), f"rev_{name}": table(ends[::-1], "true", reverse=False)}

    def _id(self, table: str, alias: str) -> str:
        key = self.schema.keys[table]
        return f"{alias}.row + 1" if key is None else f"{alias}.c{key}"

    def _saved(self, cells: dict[str, str], rows: str, origin: str) -> Any:
        path = self.schema.tables.work.saved(f"SELECT {', '.join(cells.values())} FROM {rows}", list(cells))
        self.files[path.resolve()] = NamedFile(path, origin)
        return path
