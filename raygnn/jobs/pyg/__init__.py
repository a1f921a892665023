"""Convert sampled subgraphs to PyG's `Data` and `HeteroData`."""
