"""Weights between members: tickets and stocks go over links, and the bytes over a channel of their own."""
