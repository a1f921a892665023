"""Ray actors, the launcher and the controller."""
