"""`raygnn check`: whether a machine or a cluster trains correctly."""
