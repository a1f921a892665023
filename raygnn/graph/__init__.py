"""The store: a partitioned graph on disk, and how it is built."""
