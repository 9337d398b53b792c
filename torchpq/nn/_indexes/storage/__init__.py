"""Rows in named columns, grouped in lists."""
