"""The modules that `attach` puts in a model, which ask the service for their rows."""
