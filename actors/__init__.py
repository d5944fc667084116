"""The span, DHT and session actors. The outside world arrives as arguments."""
