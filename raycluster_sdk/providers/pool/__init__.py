"""Hosts that several clusters share, each claimed on the host itself."""
