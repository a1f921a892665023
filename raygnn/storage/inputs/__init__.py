"""Resolve the paths, folders and glob patterns of a job's inputs to files."""
