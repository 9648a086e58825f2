"""Decides which versions a shard holds, and loads them."""
