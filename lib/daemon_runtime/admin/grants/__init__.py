"""Reading grant files, and changing the grants in a store."""
