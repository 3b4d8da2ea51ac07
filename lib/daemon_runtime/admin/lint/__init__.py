"""Checks grants and ACL rows against the tools that servers really have."""
