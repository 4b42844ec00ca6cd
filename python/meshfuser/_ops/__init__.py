"""The ops. Each is declared once, and every pass reads that declaration."""
