"""Backs up a home, restores it, and starts afresh what it has lost."""
