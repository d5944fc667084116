"""The C++ kernel for Llama-shaped blocks."""
