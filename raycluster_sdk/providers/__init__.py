"""Where nodes live: the Provider protocol and its implementations."""
