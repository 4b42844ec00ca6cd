"""What users see of a plan: its text, its page and its collectives."""
