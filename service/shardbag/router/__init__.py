"""The router process: gRPC and HTTP fronts over fanout/."""
