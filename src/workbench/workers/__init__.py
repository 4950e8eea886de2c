"""Run a function in a supervised process."""
