"""Assign nodes to partitions, by a hash or by a balanced min-cut. Both run as steps of tasks."""
