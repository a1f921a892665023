"""`raygnn.session()` on Ray: actors that outlive a run, and host the next run's workers."""
