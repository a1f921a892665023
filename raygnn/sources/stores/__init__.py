"""Get a job its store: open the one it names, reuse a cached one, or build a new one."""
