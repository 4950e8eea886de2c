"""One file for each backend, and the registry that finds them by name."""
