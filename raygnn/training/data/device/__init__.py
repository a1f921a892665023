"""The graph on a trainer's device: its edges and features there, and sampling from them."""
