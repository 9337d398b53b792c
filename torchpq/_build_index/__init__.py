"""Chooses, builds and tunes an index for a recall."""
