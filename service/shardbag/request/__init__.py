"""A lookup and its answer, as arrays in memory."""
