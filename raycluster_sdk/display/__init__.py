"""Plans, results and status, for people."""
