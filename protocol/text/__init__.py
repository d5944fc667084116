"""From tokens to text: stop strings, the parts of a reply, and guesses at what follows.

It may import `membership` and `requests`.
"""
