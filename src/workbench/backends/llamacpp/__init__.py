"""llama.cpp, and its GGUF files: reading, writing, running, and holding one against its original."""
