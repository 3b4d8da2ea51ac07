"""The steps of one call: identify, decide, ask, spend, record."""
