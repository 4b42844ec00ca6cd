"""What runs a host program: ranks, transports, collectives and the native executor."""
