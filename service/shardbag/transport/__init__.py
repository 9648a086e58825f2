"""Carries calls between processes: connections, TLS, and the bound on what a server holds."""
