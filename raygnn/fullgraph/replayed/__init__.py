"""Layer-wise execution of a heterogeneous model, by running its `forward` again for each layer."""
