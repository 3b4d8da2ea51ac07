"""Holds a process tree to a view of the files, with bubblewrap, and leaves it one way out."""
