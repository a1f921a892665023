"""`graph.nodes` and `graph.edges`: tables in CSV, TSV or Parquet, joined out of core by DuckDB."""
