"""Hybrid caching: choose which remote rows a trainer recomputes and which it receives. No torch is needed."""
