"""The baselines that need more than a task's own file. The driver computes them in NumPy."""
