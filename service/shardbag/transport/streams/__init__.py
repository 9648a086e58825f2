"""The caller's end of one streaming gRPC call."""
