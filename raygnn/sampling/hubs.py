"""The degrees from which a node's edges are no longer scanned. The planner reads them, so Numba is not imported."""

HUB_DEGREE, LEAST_HUB_DEGREE = 512, 256
"""The default of `training.hub_degree`, and the degree up to which a row is scanned whatever that says."""
SORTED_DEGREE = 4096
"""A row with more edges than this has its hidden edges found by binary search."""
