"""Ranks and the connections between them. Nothing here needs the compiler."""
