"""Choose the rows that a task trains on, split them, and keep their labels from leaking."""
