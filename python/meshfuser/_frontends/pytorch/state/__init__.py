"""The Python state around a traced function: what it read, which later calls check, and what it wrote."""
