"""What runs on each node beside the workers: its agent, and the readings that it goes by."""
