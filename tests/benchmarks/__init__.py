"""Our speed beside Ray's launcher and the floor. Run it with `nox -s benchmark`."""
