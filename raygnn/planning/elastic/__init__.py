"""Decide how a running job reacts when workers or nodes come and go."""
