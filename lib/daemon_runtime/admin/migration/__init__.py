"""Takes agents from permissive to enforced: derive or learn a grant, rehearse it in shadow, enforce it."""
