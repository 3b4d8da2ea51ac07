"""One module for each command, with a click `app`. main.py loads only the one that is run."""
