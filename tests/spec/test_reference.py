"""The docs and the JSON Schema say what the code does."""

import json
import re
from typing import Literal, get_args, get_origin

import jsonschema
import pytest
import yaml

from tests.spec.schema import FILE, ROOT, build, documented, fields, row_for, sections

KEYS = [(section, key, field) for section in sections() for key, field in fields(section).items()]
TEXT = "".join(page.read_text() for page in (ROOT / "docs").rglob("*.md"))


def choices(annotation):
    inner = get_args(annotation)
    return list(inner) if get_origin(annotation) is Literal else [each for part in inner for each in choices(part)]


def test_the_docs_name_every_key_and_every_choice():
    assert [key for _, key, _ in KEYS if not re.search(rf"`(\w+\.)*{key}`", TEXT)] == []
    words = {word for _, _, field in KEYS for word in choices(field.annotation) if word.isidentifier()}
    assert [word for word in words if not re.search(rf"[`:|] ?{word}\b", TEXT)] == []


def test_every_key_in_the_docs_tables_is_one_with_that_default():
    rows, wrong = documented(), []
    assert {row.key for row in rows} <= {key for _, key, _ in KEYS}
    for section, key, field in KEYS:
        row, default = row_for(section, key, rows), field.get_default()
        if row and row.default and isinstance(default, str | int | float):
            told = yaml.safe_load(re.sub(r"(?<=\d),(?=\d{3})|`", "", row.default))
            if told != default and (key, row.default) != ("name", "the file's name"):
                wrong.append(f"{row.page}: {section.__name__}.{key} is {default}, and not {row.default}")
    assert wrong == []


def test_the_schema_is_up_to_date():
    assert FILE.read_text() == build(), "run make format"


@pytest.fixture(scope="module")
def validator():
    jsonschema.Draft7Validator.check_schema(schema := json.loads(FILE.read_text()))
    return jsonschema.Draft7Validator(schema)


def test_the_schema_takes_every_job_in_the_repository(validator):
    blocks = re.findall(r"```yaml\n(.*?)```", TEXT + (ROOT / "README.md").read_text(), re.DOTALL)
    texts = [file.read_text() for file in (ROOT / "jobs").glob("*.yaml")]
    for text in texts + [block for block in blocks if re.search("^graph:", block, re.MULTILINE)]:
        validator.validate(json.loads(json.dumps(yaml.safe_load(text), default=str)))  # To an editor, dates are text.
    validator.validate(
        {"graph": {"edges": "a.csv", "split": "fold"}, "model": "gat", "resources": {"trainers": "auto"}}
    )
    validator.validate({"graph": {"synthetic": {"nodes": "10_000"}}, "task": {"target": ["user", "buys", "item"]}})


@pytest.mark.parametrize(
    "change",
    [{"trainig": {}}, {"training": {"epochs": 0}}, {"model": {"name": "sag"}}, {"graph": {"edges": {"pth": "a"}}}],
)
def test_the_schema_refuses_mistakes(validator, change):
    assert not validator.is_valid({"graph": {"edges": "a.csv"}} | change)
