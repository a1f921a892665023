"""The ways to choose a node's neighbours, one for each `training.sampling`. `spec/registry.py` lists them."""
