"""The process group, and the DDP replica that all-reduces over it."""
