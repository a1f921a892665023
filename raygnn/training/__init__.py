"""What one rank does: load batches, take steps and all-reduce gradients."""
