"""Files and folders that appear whole or not at all, on local disks and in buckets."""
