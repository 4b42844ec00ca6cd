"""Watches the Python state around a traced function: what it reads, which later calls check, and what it writes."""
