"""Turns a module's `forward` into a list of operations, for whole-graph passes and for trimming sampled subgraphs."""
