"""Every bound in one place. `docs/limits.md` says what happens at each."""

# Connections
ADDRESSES_PER_PEER = 16
CONNECTIONS = 512
HANDSHAKES = 128
DIAL_SECONDS = 3.0
