"""Errors, settings, JSON, time and redaction: what every other package may use."""
