"""Ways to start a process and open a socket somewhere: here, over SSH, in a container."""
