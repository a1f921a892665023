"""A search over a job's settings: its trials, their sizes, and its best run."""
