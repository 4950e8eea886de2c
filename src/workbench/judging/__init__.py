"""Outputs become a verdict."""
