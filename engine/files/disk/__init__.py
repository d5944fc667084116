"""What peerd itself has stored on this machine: whose it is, who uses it, and freeing it."""
