"""Guess a job for `raygnn init` from the names and values of the columns in the user's tables."""
