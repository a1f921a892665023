"""Generate `job.schema.json` from the spec's classes, with descriptions from the docs' tables. `make format` runs it.

Usage: python -m tests.spec.schema
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import get_args

from raygnn.spec.fields import Listed, Section
from raygnn.spec.job import JobSpec
from raygnn.spec.task import Task

ROOT = Path(__file__).parents[2]
FILE = ROOT / "raygnn/spec/job.schema.json"
TEXT, PATHS = {"type": "string"}, {"type": "array", "items": {"type": "string"}}
BOUNDS = {"ge": "minimum", "gt": "exclusiveMinimum", "le": "maximum", "lt": "exclusiveMaximum"}
# YAML 1.1 takes 5e-4 for text, and YAML 1.2, which editors read, 10_000.
VARIABLE = {"type": "string", "pattern": r"\$\{|^[-+]?[\d.]+[eE][-+]?\d+$|^\d+(_\d+)+$"}


@dataclass(frozen=True)
class Row:
    """One key's row in a table of keys in the docs."""

    page: str
    table: frozenset
    """All the keys in the same table."""
    key: str
    default: str | None
    meaning: str


def documented():
    """The rows of all tables of keys."""
    rows = []
    for page in sorted((ROOT / "docs").rglob("*.md")):
        for table in re.findall(r"^\| Key.*\n.*\n((?:\|.*\n)+)", page.read_text(), re.MULTILINE):
            lines = [re.split(r"(?<!\\)\|", line)[1:-1] for line in table.splitlines()]
            named = [(re.findall(r"`(?:\w+\.)*(\w+)`", line[0]), [cell.strip() for cell in line[1:]]) for line in lines]
            all_keys = frozenset(key for keys, _ in named for key in keys)
            for keys, (*default, meaning) in named:
                defaults = default[0].split(", ") if default and len(keys) > 1 else default
                defaults = defaults if len(defaults) == len(keys) else [None] * len(keys)
                rows += [Row(page.name, all_keys, *each, meaning) for each in zip(keys, defaults, strict=True)]
    return rows


def sections():
    def descendants(cls):
        return {cls}.union(*map(descendants, cls.__subclasses__()))

    used = {JobSpec.__name__, *JobSpec.model_json_schema()["$defs"]}
    return sorted((cls for cls in descendants(Section) if cls.__name__ in used), key=lambda cls: cls.__name__)


def fields(section):
    return {field.alias or name: field for name, field in section.model_fields.items()}


def row_for(section, key, rows):
    """Return the docs' row for a section's key, from a table in which at least half of the keys are that section's.

    The page on databases has keys that other sections share, with other meanings.
    """
    rows = [row for row in rows if row.page != "databases.md" or section.__name__.startswith("Database")]
    fitting = [row for row in rows if row.key == key and 2 * len(row.table & fields(section).keys()) >= len(row.table)]
    return max(fitting, key=lambda row: len(row.table & fields(section).keys()), default=None)


def loosened(schema):
    """Widen a schema to accept what the loader does: `${NAME}` for any value, and a number for text."""
    schema = {BOUNDS.get(key, key): value for key, value in schema.items() if key not in ("title", "description")}
    for key in ("items", "additionalProperties"):
        schema |= {key: loosened(schema[key])} if isinstance(schema.get(key), dict) else {}
    if "anyOf" in schema:
        return schema | {"anyOf": list(map(loosened, schema["anyOf"]))}
    if "enum" in schema or "const" in schema or schema.get("type") in ("integer", "number", "boolean"):
        return {"anyOf": [schema, {"$ref": "#/$defs/variable"}]}
    return schema | {"type": ["string", "number"]} if schema.get("type") == "string" else schema


def short_forms(section):
    samples = {"string": "text", "integer": 1}
    kinds = [kind for kind, sample in samples.items() if isinstance(section.spelled_out(sample), dict)]
    return [{"type": kinds}, *[PATHS] * ("path" in fields(section))] if kinds else []


def is_listed(field):
    return Listed in field.metadata or any(Listed in get_args(each) for each in get_args(field.annotation))


def build():
    schema, rows = JobSpec.model_json_schema(), documented()
    given, made = schema.pop("$defs") | {JobSpec.__name__: schema}, {"variable": VARIABLE}
    for section in sections():
        properties = {}
        for key, field in fields(section).items():
            own = dict(given[section.__name__]["properties"][key])
            about = {"default": own.pop("default")} if "default" in own else {}
            value = {"anyOf": [TEXT, PATHS, {"type": "null"}]} if key == "path" else loosened(own)
            if (section, key) == (Task, "target"):
                value = {"anyOf": [value, PATHS]}
            if is_listed(field):
                value = {
                    "anyOf": [value, next(each for each in value.get("anyOf", [value]) if "items" in each)["items"]]
                }
            if (row := row_for(section, key, rows)) and row.meaning:
                about["description"] = re.sub(r"\[([^]]*)\]\([^)]*\)", r"\1", row.meaning)
            properties[key] = value | about
        required = given[section.__name__].get("required", [])
        whole = {"type": ["object", "null"], "properties": properties, "additionalProperties": False}
        whole |= {"required": required} if required else {}
        made[section.__name__] = {"anyOf": [whole, *forms]} if (forms := short_forms(section)) else whole
    head = {"$schema": "http://json-schema.org/draft-07/schema#", "title": "A raygnn job"}
    top = made.pop(JobSpec.__name__)
    lines = [f"{json.dumps(key)}: {json.dumps(value, ensure_ascii=False)}" for key, value in (head | top).items()]
    definitions = ",\n".join(
        f"{json.dumps(name)}: {json.dumps(each, ensure_ascii=False)}" for name, each in made.items()
    )
    return ("{\n" + ",\n".join([*lines, f'"definitions": {{\n{definitions}\n}}']) + "\n}\n").replace(
        "#/$defs/", "#/definitions/"
    )


if __name__ == "__main__":
    FILE.write_text(build())
