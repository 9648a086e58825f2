"""What a user would otherwise build. Each server is a module to run."""
