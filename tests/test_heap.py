"""The heap of training gives no two tensors the same memory, and joins what is freed."""

import random

import torch

from meshfuser._runtime.heap import Heap


def test_tensors_keep_their_values_whatever_is_taken_freed_and_released():
    heap, choices, held = Heap(), random.Random(0), {}
    heap.open()
    first = heap.take(4, torch.int32).data_ptr()
    for number in range(2000):
        if held and choices.random() < 0.48:
            value = choices.choice(list(held))
            assert held.pop(value).eq(value).all()
        else:
            held[number] = heap.take(4 * choices.randint(2, 5000), torch.int32).fill_(number)[1:]
        if number % 100 == 0:
            heap.release()
    held.clear()
    assert heap.take(1 << 24, torch.uint8).data_ptr() == first


def test_a_heap_that_is_closed_or_too_small_gives_nothing():
    heap = Heap()
    assert heap.take(64, torch.uint8) is None
    heap.open()
    assert heap.take(1 << 50, torch.uint8) is None
