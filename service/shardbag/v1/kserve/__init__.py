"""Generated from protos/kserve/. Only the router loads it."""
