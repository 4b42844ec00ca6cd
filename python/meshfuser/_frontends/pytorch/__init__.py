"""PyTorch programs: traced in global shapes, with DTensors as their annotations."""
