"""Keeps this host's copy of the policy fresh, and ships its records."""
