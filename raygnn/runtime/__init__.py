"""The executors that a job can run on, and the workers that they run. Only `runtime.ray` imports Ray."""
