"""The job's schema, units, overrides and errors."""
