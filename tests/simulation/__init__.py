"""The real pool, lock and watch, run on the fake's hosts under seeded faults and a driven clock."""
