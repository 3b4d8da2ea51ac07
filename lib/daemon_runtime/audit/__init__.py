"""The audit trail: journals written before each call, shipped to the store, read and verified."""
