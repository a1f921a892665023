"""The workers that every executor runs. They forward calls to plain classes, and do not import Ray."""
