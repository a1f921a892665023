"""Pure functions from a snapshot of the cluster to a decision."""
