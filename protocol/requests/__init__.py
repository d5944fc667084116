"""What a caller may ask, and what it hears back. A new option begins in `options.py`.

It imports only `membership`.
"""
