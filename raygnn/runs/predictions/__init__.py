"""Write and read predictions and embeddings, under the user's ids."""
