"""Shows users a plan as text, as a page and as a list of collectives."""
