"""A trainer's steps: training and evaluation, on samples or on the whole graph."""
