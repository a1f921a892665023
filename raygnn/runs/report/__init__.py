"""What a run did and why it took the time it did, from its folder alone."""
