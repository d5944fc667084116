"""Messages, errors, limits, interfaces and pure rules. No I/O."""
