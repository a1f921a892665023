from dataclasses import dataclass, fields

from raygnn.runs.folder.saved_model import MODEL_SCHEMA
from raygnn.storage.records import Schema


def test_every_field_of_a_stored_class_has_its_key():
    """A new field changes a format, so it needs a key and a migration."""
    unstored = {
        f.name for kind, keys in MODEL_SCHEMA.fields.items() for f in fields(kind) if f.name not in keys.values()
    }
    assert unstored == {"stamps"}


@dataclass
class Inner:
    renamed: int


@dataclass
class Outer:
    items: dict[str, list[tuple[int, Inner | None]]]


def test_a_field_can_be_renamed_without_changing_the_format():
    schema, stored = Schema({Outer: "items", Inner: "old=renamed"}), {"items": {"a": [[1, {"old": 2}], [3, None]]}}
    value = Outer({"a": [(1, Inner(2)), (3, None)]})
    assert (schema.dump(value), schema.load(Outer, stored)) == (stored, value)
