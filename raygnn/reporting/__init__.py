"""What people look at: the progress display, TensorBoard scalars and the report."""
