"""Connects the ranks of a job. Nothing here needs the compiler."""
