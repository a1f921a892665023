"""Build a hash-partitioned store in pieces that any node can compute and that survive a failure."""
