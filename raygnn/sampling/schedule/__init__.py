"""Which steps a job has, and which seeds each step takes."""
