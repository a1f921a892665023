"""One rank's loop: feeding, stepping, collectives and evaluation."""
