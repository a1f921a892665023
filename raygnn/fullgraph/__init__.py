"""Runs a model layer by layer over partitions, in chunks."""
