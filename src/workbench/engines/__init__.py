"""A built model that can be called, observed and saved."""
