"""Run a build's tasks on a Ray cluster."""
