"""What a job predicts: each task's labels, loss, metrics, baseline and output columns."""
