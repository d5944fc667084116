"""This machine: its devices, their memory and their speed.

It asks the engines what they can run on, so no other room imports it.
"""
