"""What was asked and what came out, as plain data. Nothing here imports torch."""
