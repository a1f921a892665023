"""The executor that runs each worker as a Ray actor, and all else that needs Ray."""
