"""The Ray tasks that help to build a store."""
