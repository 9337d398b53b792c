"""Indexes: ``Index`` has ids and filters, ``VectorIndex`` geometry, and ``kinds`` the codes."""
