"""`docker run` flags, from their words to the Engine API."""
