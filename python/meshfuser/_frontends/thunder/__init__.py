"""Gives Lightning Thunder an executor whose fusions go through the torch frontend."""
