"""How a remote server is reached and signed in to. Only sign_in.py loads the `mcp` SDK, and no proxy imports that."""
