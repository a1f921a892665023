"""Read a graph from tables of nodes and edges (CSV, JSON, Parquet or Arrow), by the tasks of a build.

Start at `graph.Tables`. `files` opens the tables, `parts` runs tasks on their rows, `columns` interprets their cells
and `ids` matches their ids. The modules here turn them into the node sets, edge sets and labels that the builder takes.
"""
