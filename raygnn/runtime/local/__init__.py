"""The executor that runs every worker in the calling process."""
