"""Files and folders on local disks and in buckets: atomic writes, locks, fingerprints and memory-mapped arrays."""
