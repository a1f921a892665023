"""What runs on each node beside the workers: the node agent, and its readings of memory and processes."""
