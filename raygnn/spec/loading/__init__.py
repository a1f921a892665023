"""Turn a job file, a dict or a `JobSpec`, with its overrides, into a validated `JobSpec`."""
