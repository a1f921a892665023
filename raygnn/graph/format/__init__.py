"""The store's on-disk format, and the chunks of input that a store is built from."""
