"""The job spec: its pydantic schema, how it is loaded, and the units and errors that all other packages use."""
