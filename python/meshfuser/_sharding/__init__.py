"""From an annotated definition to a program of local ops and collectives, the same on every rank."""
