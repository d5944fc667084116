"""llama.cpp as a contender: its build, and its own benchmark tool at its best settings."""
