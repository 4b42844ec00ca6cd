"""Traces a layer that repeats once, and makes a call of that for each of its twins."""
