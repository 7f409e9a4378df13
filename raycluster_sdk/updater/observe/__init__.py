"""The first stage: reading what runs, and the local files, into a snapshot."""
