"""Layer-wise execution of a model that `torch.fx` can trace."""
