"""Runs `claude` under a grant, with no tool outside the gate. Empty, because proxies and hooks import through it."""
