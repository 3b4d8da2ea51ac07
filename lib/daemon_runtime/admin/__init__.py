"""What an operator does: edit, explain, lint, migrate, copy and prune."""
