"""The status line of a run that is under way."""
