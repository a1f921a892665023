"""One job from spec to result."""
