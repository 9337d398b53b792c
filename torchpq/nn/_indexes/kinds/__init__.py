"""One file for each kind of code, flat and inverted."""
