"""The built-in models, and the wrappers that run a user's own."""
