"""A whole cluster on one container engine."""
