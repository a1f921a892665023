"""Gather and cache the feature rows of a sampled subgraph."""
