"""A trainer's input pipeline, from sampled shards to tensors on its device."""
