"""The tensor operations that built-in models are made of."""
