"""One Slurm job for each node, reached through the login node."""
