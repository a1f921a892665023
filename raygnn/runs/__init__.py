"""The run folder, its events and the progress display."""
