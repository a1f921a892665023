"""What Ray's dashboard shows of a job, beyond its log: each actor's log, and the bar of tasks."""
