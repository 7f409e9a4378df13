"""What a cluster remembers beside its records: its config, its history and its ended jobs."""
