"""Text generation by Quantir and by llama.cpp, from the same GGUF files."""
