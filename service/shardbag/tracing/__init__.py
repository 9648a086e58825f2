"""OpenTelemetry tracing. Only `spans` and `export` import it, and only once it is in use."""
