"""Shell command lines: what they would run, and which rules cover that. Only `parser` loads the grammar."""
