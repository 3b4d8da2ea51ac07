"""Holds a call until a person answers."""
