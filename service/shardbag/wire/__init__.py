"""Arrays to and from messages, channel options, and the multiplexed stream."""
