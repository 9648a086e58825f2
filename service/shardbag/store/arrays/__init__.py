"""Versions and row updates from a caller's own arrays: `publish` and `publish_update`."""
