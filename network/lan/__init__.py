"""Finding members on a LAN, and letting new machines in, through notices in multicast DNS.

Only `station.py` knows zeroconf. Anyone on the LAN can read and forge notices, so what matters is sealed.
"""
