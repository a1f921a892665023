"""The driver's state machine: membership, generations and recovery. It runs on any `Executor`, and has no Ray in it."""
