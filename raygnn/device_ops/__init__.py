"""The operations of a step on a GPU, each written in torch and again as a Triton kernel."""
