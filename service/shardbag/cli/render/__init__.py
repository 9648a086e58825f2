"""Prints models, plans and reports for a terminal."""
