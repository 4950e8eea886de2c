"""Say why a GGUF file differs from its original, by experiments on changed copies of it."""
