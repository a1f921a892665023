"""Estimate each worker's memory, and decide which workers may start."""
