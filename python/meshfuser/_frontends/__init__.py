"""Frontends only build IR."""
