"""The executors that a job can run on, and the real workers. Only `runtime.ray` imports Ray."""
