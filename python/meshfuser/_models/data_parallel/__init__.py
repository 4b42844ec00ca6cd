"""Data parallelism, in which each replica runs programs of its own and a store moves parameters and gradients."""
