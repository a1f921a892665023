"""Users' graphs, read as streams of chunks."""
