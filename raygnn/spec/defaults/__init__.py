"""Keep an existing job's identity and results the same when the spec gains keys or changes its defaults."""
