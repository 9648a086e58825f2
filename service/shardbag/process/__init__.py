"""What the router and the shard share as processes: ports, probes, signals and logs."""
