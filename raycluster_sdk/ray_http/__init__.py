"""Ray's HTTP API: nodes, demand and jobs."""
