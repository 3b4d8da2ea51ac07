"""Grants, constraints, the ACL and the decision. Pure: no I/O and no clock."""
