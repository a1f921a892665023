"""Build a store from the chunks that a source yields."""
