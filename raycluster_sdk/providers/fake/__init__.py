"""A model of nodes and of Ray in memory, for tests."""
