"""Decides which versions a shard holds, loads them, and finds the rows of each."""
