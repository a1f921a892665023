"""Folders in S3 and GCS buckets, and the lease that gives one a single writer."""
