"""One module for each command, with a typer `app`. main.py loads only the one that is run."""
