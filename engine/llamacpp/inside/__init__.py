"""What runs in the child process.

library    llama.cpp's functions, and ours from `src/`
gpus       its devices
model      loading the weights
context    one batch through a stretch of the graph
survey     where the graph can be entered, and what a sequence costs
sequences  each sequence's cache, and its snapshots
span       a loaded span, which answers requests
main       the process
"""
