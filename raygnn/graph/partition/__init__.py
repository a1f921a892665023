"""Balanced min-cut partitioning that keeps the edges on disk."""
