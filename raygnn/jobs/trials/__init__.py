"""Run a user's model on small graphs in the driver, to learn what the job must give it."""
