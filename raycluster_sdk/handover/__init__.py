"""Two ordinary clusters side by side, and the move from one to the other."""
