"""Graphs that are given as arrays: `.npy` and `.npz` files, OGB folders and PyG objects."""
