"""A folder for each runtime, what they share, and the registry that finds them by name."""
