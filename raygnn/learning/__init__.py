"""Models, tasks and metrics."""
