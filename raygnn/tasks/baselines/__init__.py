"""The stronger baselines: a model of the features alone, and repeating the past. The driver computes them in NumPy."""
