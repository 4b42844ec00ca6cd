"""Turns a host program into instructions, gives them memory, and runs them on the native executor."""
