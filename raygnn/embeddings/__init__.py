"""Learned node embeddings, which are stored and updated where their partition is."""
