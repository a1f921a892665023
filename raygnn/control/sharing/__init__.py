"""Sharing a cluster with other jobs: who holds what, and the queue of those that wait."""
