"""Open a finished run: its results, its model's code, and the graph that it was trained on."""
