"""Turns users' programs, in nvFuser's API, PyTorch or Thunder, into definitions, and handles their calls."""
