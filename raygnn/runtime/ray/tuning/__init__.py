"""Ray Tune: its search spaces, searchers and schedulers, and its actors, in which trials run."""
