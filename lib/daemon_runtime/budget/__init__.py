"""Budgets and rates, shared by all of an agent's processes."""
