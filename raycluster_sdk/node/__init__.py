"""What is done to one real node through a runner."""
