"""A small program on the machine that carries many commands over one stream."""
