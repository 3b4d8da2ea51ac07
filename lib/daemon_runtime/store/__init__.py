"""Entity stores, the local copy of their policy, and the worker that keeps the two in step."""
