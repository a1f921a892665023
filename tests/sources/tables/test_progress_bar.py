"""DuckDB's progress bar, which it sets up in another way for notebooks and interactive shells."""

import os
import sys
from functools import cache
from pathlib import Path

import duckdb
import nbformat
import pytest
from nbclient import NotebookClient

from raygnn.sources.tables.parts import sql

CELL = """
import sys

sys.modules["ipywidgets"] = None  # as if it were not installed

import pandas as pd
import raygnn

nodes = pd.DataFrame({"id": range(20), "label": [0, 1] * 10, "age": range(20)})
edges = pd.DataFrame({"source": range(19), "target": range(1, 20)})
print(raygnn.partition(graph={"nodes": {"path": nodes, "features": "age"}, "edges": edges}, output="store"))
"""


@pytest.mark.slow
def test_tables_are_read_in_a_notebook_without_ipywidgets(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(CELL)])
    NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = notebook.cells[0].outputs
    assert {output.output_type for output in outputs} == {"stream"}
    assert "20 nodes and 19 edges" in "".join(output.text for output in outputs)


def test_the_bar_is_turned_off_where_duckdb_turns_it_on(tmp_path, monkeypatch):
    """Only a slow query would draw it, so this looks at the setting."""
    connect = duckdb.connect

    def connect_as_in_a_shell(**options):
        db = connect(**options)
        db.execute("SET enable_progress_bar = true")
        return db

    monkeypatch.setattr(duckdb, "connect", connect_as_in_a_shell)
    monkeypatch.setattr(sql, "_database", cache(sql._database.__wrapped__))
    with sql.cursor() as shared, sql.spilling(tmp_path, 1) as spilling:
        for connection in (shared, spilling):
            assert connection.execute("SELECT current_setting('enable_progress_bar')").fetchall() == [(False,)]
