"""Takes a definition and the inputs of a call to a running program, and caches what it makes."""
