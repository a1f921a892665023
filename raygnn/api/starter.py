"""`raygnn init` and `raygnn schema`: a first job file, and the JSON Schema that editors check it with."""

import os
import shlex
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from raygnn.spec.errors import InputError

SCHEMA = "job.schema.json"
_GENERATED = {"synthetic": {"nodes": 10_000, "degree": 20, "features": 32, "classes": 8, "signal": 0.15}}
_SETTINGS: dict[str, dict[str, Any]] = {
    "model": {"name": "sage", "hidden": 64, "layers": 2},
    "training": {"epochs": 10, "batch_size": 512, "num_neighbors": [15, 10], "lr": 0.01},
}
_TEMPORAL_SETTINGS = {
    "model": {**_SETTINGS["model"], "edge_age": True},
    "training": {**_SETTINGS["training"], "sampling": "recent"},
}


def schema_text() -> str:
    """Return the JSON Schema of a job file."""
    return (files("raygnn.spec") / SCHEMA).read_text(encoding="utf-8")


def write_starter(
    file: Path, nodes: str | None, edges: str | None, label: str | None, database: str | None = None
) -> list[str]:
    """Write a job file, and its JSON Schema beside it. Return the lines to show the user.

    The job is guessed from the tables `nodes` and `edges`, or from a `database`, and the column `label`. Without them
    its graph is generated.
    """
    if os.path.lexists(file):
        raise InputError(f"{file} is there already. Give another name, as in raygnn init other.yaml")
    if database is not None and (nodes or edges):
        raise InputError("--database has the nodes and the edges. Leave out --nodes and --edges")
    if database is not None and label is None:
        raise InputError("--label is missing. Name the column to predict, as in --label customers.churned")
    if edges is None and database is None and (nodes or label):
        raise InputError("--edges is missing. A graph needs edges")
    job: dict[str, Any] = {"graph": _GENERATED, "task": "node_classification"}
    about, notes = "Its graph is generated. For your own tables: raygnn init --nodes FILE --edges FILE", []
    settings = _SETTINGS
    if edges is not None or database is not None:
        from raygnn.sources.guessing.database import guess_database_job
        from raygnn.sources.guessing.job import guess_job

        guess = guess_job(nodes, str(edges), label) if database is None else guess_database_job(database, str(label))
        settings = _TEMPORAL_SETTINGS if guess.is_temporal else settings
        for table in guess.tables:
            if "://" not in table["path"] and not Path(table["path"]).expanduser().is_absolute():
                table["path"] = os.path.relpath(Path(table["path"]).resolve(), file.parent.resolve())
        job, notes = {"graph": guess.graph, "task": guess.task}, guess.notes
        about = "It is guessed from the tables."
    text = yaml.safe_dump(job | settings, sort_keys=False, allow_unicode=True, default_flow_style=None, width=100)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.with_name(f"raygnn-{SCHEMA}").write_text(schema_text(), encoding="utf-8")
        header = f"# yaml-language-server: $schema=raygnn-{SCHEMA}\n# {about}\n"
        file.write_text(header + text.replace("${", "$${"), encoding="utf-8")
    except OSError as error:
        raise InputError(f"Cannot write {file}: {error.strerror}. Choose another place") from None
    return [*notes, f"Wrote {file}, a job of {job['task']}. {about}", f"Next: raygnn run {shlex.quote(str(file))}"]
