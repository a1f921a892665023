"""Which workers a job has and where: reserving room, starting and replacing workers, and following the cluster."""
