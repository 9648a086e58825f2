"""Measurements of shardbag, and of what a user would otherwise build. They need Linux."""
