"""Shows open prompts to a person, and takes the answers."""
