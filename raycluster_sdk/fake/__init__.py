"""A world of hosts in memory, their drivers, and their Ray."""
