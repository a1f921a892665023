"""Read a graph from tables of nodes and edges (CSV, JSON, Parquet or Arrow), joined out of core by DuckDB.

Start at `graph.Tables`. `files` opens the tables, `columns` interprets their cells, and the modules here turn them into
the node sets, edge sets and labels that the store builder takes.
"""
