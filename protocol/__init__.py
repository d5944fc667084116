"""Messages, errors, limits, interfaces and pure rules. No I/O, and no other folder of peerd.

Each room may import those above it in this list, and the modules beside them.

    membership/  who is in the swarm
    requests/    what a caller may ask, and what it hears back
    text/        from tokens to text
    placing/     which blocks a peer holds
    routes/      which peers a session uses
    doctor/      how the swarm is doing
    wire/        what travels between peers
    span/        how one span shares its cache and its turns
"""
