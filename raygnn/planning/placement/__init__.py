"""Place trainers, samplers and partitions on nodes."""
