"""Automatic sharding: chooses the layouts of a program's inputs by what they cost."""
