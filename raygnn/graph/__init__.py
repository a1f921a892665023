"""The store's format, the chunks it is built from, and the partitioner."""
