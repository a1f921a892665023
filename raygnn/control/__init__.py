"""The driver's state machine: membership, generations and recovery. It runs on any `Executor`, without Ray.

A member is one worker of the job. A generation is a fixed group of members that work together, with one process group,
until one is lost or the group is resized.
"""
