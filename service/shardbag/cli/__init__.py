"""The `shardbag` command."""
