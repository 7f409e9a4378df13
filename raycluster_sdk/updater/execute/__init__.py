"""The third stage: walking a plan's stages, with each node's record kept true."""
