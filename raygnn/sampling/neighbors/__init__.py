"""Neighbour sampling: from a shard's seeds to its subgraph."""
