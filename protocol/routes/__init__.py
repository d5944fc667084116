"""Which peers a session should use, how much it may reserve, and how long it waits.

It may import `placing`, `requests` and `membership`.
"""
