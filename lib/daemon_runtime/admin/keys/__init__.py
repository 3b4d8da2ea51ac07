"""Makes, lists and revokes agents' keys, and says whose signatures this host accepts."""
