"""The Python front door. `raygnn/__init__.py` lists its public names."""
