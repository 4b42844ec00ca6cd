"""The graph of a program: how an op is declared, and how ops are put together into a definition."""
