"""Loop nests: the form in which a kernel is fused, and from which both targets are printed."""
