"""Score a few nodes or links at a time, in the calling process. Start at `scorer.Scorer`."""
