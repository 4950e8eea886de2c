"""Explain and repair, built from trials."""
