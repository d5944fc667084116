"""Describes a peer to the system's service manager. It writes a file, and runs nothing."""
