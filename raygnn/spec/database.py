"""`graph.database`: a database whose rows are nodes, and whose foreign keys are edges."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, PrivateAttr, WithJsonSchema, model_validator

from raygnn.spec.fields import AtMost, InputLocation, KeyProblem, Listed, Seconds, Section
from raygnn.spec.tables import Feature, Files, NumberRules, Query, Separator

NONE = ""
"""The `id` or `time` of a table that has none. A job file writes it as `false`."""
_ColumnOrNone = Annotated[
    str | None,
    BeforeValidator(lambda given: NONE if given is False else given),
    WithJsonSchema({"anyOf": [{"type": "string"}, {"const": False}, {"type": "null"}]}),
]


class DatabaseTable(Files, NumberRules):
    """What a job says about one table. The keys, the time and the features that it leaves unset are inferred."""

    query: Query | None = None
    id: _ColumnOrNone = None
    foreign_keys: dict[str, str] | None = None
    time: _ColumnOrNone = None
    features: Annotated[list[Feature], Listed] | None = None
    label: Annotated[list[str], Listed] = []
    unlabelled: Annotated[list[str], Listed] = []
    label_separator: Separator | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.query and self.path:
            raise KeyProblem("query", "there is a path already. Keep one of the two")
        for item in self.features or ():
            if item.path:
                raise KeyProblem("features", "are columns of this table. Make the file a table of its own")
            if item.withhold:
                raise KeyProblem("features", "withhold: true is for the features of edges. Leave this feature out")
        return self


class Database(Section):
    """`graph.database`: a SQLite or DuckDB file, or a folder of tables. A path alone stands for `path`."""

    path: InputLocation
    tables: dict[str, DatabaseTable] = {}
    exclude: Annotated[list[str], Listed] = []
    freeze: bool = False
    query_timeout_s: Annotated[Seconds, AtMost(10**9)] = 3600
    _trained: dict[str, Any] = PrivateAttr(default_factory=dict)

    @classmethod
    def spelled_out(cls, given: Any) -> Any:
        return given if isinstance(given, dict | Section) else {"path": given}

    @property
    def trained(self) -> dict[str, Any]:
        """The `tables` of a trained model's database, with all that was inferred then. Empty without such a model."""
        return self._trained

    def for_model(self, tables: dict[str, Any]) -> "Database":
        """Return a copy that has `trained` set."""
        copy = self.model_copy()
        copy._trained = tables
        return copy

    def excludes(self, name: str) -> bool:
        """Whether `exclude` lists a table, or a column given as `TABLE.COLUMN`."""
        return name.lower() in (each.strip().lower() for each in self.exclude)


def table_key(name: str, key: str = "") -> str:
    """Return the dotted key of a table's section, or of one `key` in it, for messages."""
    return f"graph.database.tables.{name}" + f".{key}" * bool(key)
