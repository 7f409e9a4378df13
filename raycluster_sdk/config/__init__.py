"""What a cluster should be: frozen classes, and their YAML and dict forms."""
