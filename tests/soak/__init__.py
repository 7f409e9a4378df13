"""Random edits and faults on real hosts."""
