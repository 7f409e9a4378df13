"""Finding a container engine, and speaking its API."""
