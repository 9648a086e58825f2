"""Splits an attached model into its lookups and a dense half that can be exported."""
