"""The second stage: from a snapshot to a plan, with no I/O."""
