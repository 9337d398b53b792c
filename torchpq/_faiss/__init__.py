"""Moves indexes to and from Faiss, with no retraining."""
