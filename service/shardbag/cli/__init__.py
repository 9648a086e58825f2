"""The `shardbag` command, one file for each subcommand."""
