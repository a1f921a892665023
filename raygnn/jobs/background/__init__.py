"""Runs in the background, for `raygnn.start`: in a child process or as a Ray job."""
