"""Runs a user's traced module on a sampled subgraph, computing only the rows that the next layer needs.

A subgraph's nodes are ordered by hop and its edges by target, so the rows that are needed are always the first ones.
`jobs.trials.trimming` checks that a module gives the same results that way, and makes the `TrimPlan`.
"""
