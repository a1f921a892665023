"""The public functions. `raygnn/__init__.py` lists their names."""
