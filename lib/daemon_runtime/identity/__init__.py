"""Who a caller claims to be, and the keys that prove it."""
