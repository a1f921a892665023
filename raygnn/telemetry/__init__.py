"""Meters that time each phase of a step, and the event log that records a run."""
