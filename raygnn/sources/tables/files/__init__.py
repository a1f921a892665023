"""Open CSV, JSON and Parquet files as tables in a DuckDB session."""
