"""What a router knows of its shards: who holds what, and which version is served."""
