"""The `EntityStore` protocol, its three back ends, and the home's copy of their policy."""
