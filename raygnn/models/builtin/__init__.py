"""The built-in models, one file for each `model.name`. `spec/registry.py` lists them."""
