"""What travels between peers: messages, their frames, flow control, and the `Network` interface.

A new message goes into `messages.py`. It may import every room but `span`.
"""
