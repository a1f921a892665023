"""Run a build as steps of tasks, on this machine or on a cluster. The tasks exchange arrays through a shared folder.

Start at `steps.Steps`. `docs/design/internals.md` describes how a build uses it.
"""
