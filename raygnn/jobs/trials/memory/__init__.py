"""Measures the memory of a step of any model, by running it on small batches that are shaped like a real shard."""
