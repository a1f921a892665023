"""Runs that go on beside the caller, in a child process or as a Ray job."""
