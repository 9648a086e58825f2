"""The parts of the scaling benchmark that take a model or a request to its limits."""
