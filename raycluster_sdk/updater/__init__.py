"""From a config to a plan, and from a plan to a running cluster."""
