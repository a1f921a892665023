"""Tries a user's model out on small graphs, on the driver, to learn what the job must give it."""
