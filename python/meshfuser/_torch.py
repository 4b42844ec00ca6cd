"""The private names of torch that meshfuser uses."""

import torch


def current_raw_stream(device_index: int) -> int:
    """`torch.cuda.current_stream` takes longer than a launch does."""
    return torch._C._cuda_getCurrentRawStream(device_index)
