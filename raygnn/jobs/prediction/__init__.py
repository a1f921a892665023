"""The job that `raygnn predict` builds from a finished run."""
