"""Traces PyTorch programs in global shapes, with DTensors as their annotations."""
