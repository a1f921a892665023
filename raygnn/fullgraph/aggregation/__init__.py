"""The three ways to aggregate a layer's messages over its edges."""
