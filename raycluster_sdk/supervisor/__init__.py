"""The supervisor: the program that `supervise` leaves on each node.

These files are sent to nodes, so they must run on Python 3.8 with the standard library alone. The
fake runs the same `rules`, `head` and `worker` on its own hosts.
"""
