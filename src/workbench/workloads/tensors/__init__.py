"""Calls on tensors that the user gives, judged by the numeric test."""
