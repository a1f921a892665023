"""The run folder: its files, its lock, and what a job does with a run that is already there."""
