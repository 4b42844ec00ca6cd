"""Memory-bound fusions on one GPU, beside eager, torch.compile, nvFuser if it imports, and a plain copy."""

import importlib
import sys
from functools import partial

import torch

import meshfuser
from timing import median_time, paired_rounds, speedup
from workloads import GPU_SHAPE, with_autograd, workloads

BANDWIDTH_TARGET = 0.85  # of a copy's


def nvfuser():
    for name in ("nvfuser_direct", "nvfuser"):
        try:
            return importlib.import_module(name)
        except ImportError:
            pass
    return None


def measure(name, workload, dtype) -> bool:
    inputs = workload.inputs(dtype, "cuda")
    torch._dynamo.reset()
    contenders = {module.__name__: workload.defined(module, inputs) for module in filter(None, [meshfuser, nvfuser()])}
    contenders["eager"] = with_autograd(workload.eager, inputs, None)
    contenders["torch.compile"] = with_autograd(torch.compile(workload.eager, dynamic=False), inputs, None)
    known = workload.checked_as or workload
    known.check(known.defined(meshfuser, inputs)(), inputs)

    # A copy that reads and writes as many bytes in all as the fusion must.
    traffic = sum(x.nbytes for x in [*inputs, *contenders["meshfuser"]()])
    source, destination = torch.empty(2, traffic // 512 * 256, dtype=torch.uint8, device="cuda")
    contenders["copy"] = partial(destination.copy_, source)

    rounds = paired_rounds(contenders, rounds=11, seconds=0.01, settle=torch.cuda.synchronize)
    of_copy, over_compile = (speedup(rounds, "meshfuser", peer) for peer in ("copy", "torch.compile"))
    met = of_copy >= BANDWIDTH_TARGET and over_compile >= 1
    times = ", ".join(f"{who} {median_time(rounds, who) * 1e6:,.0f} us" for who in contenders)
    rate = traffic / median_time(rounds, "meshfuser") / 1e9
    verdict = f"{rate:,.0f} GB/s, {of_copy:.0%} of copy, {over_compile:.2f}x torch.compile{'' if met else ', MISSED'}"
    print(f"{name}, {dtype}: {verdict}\n    {times}", flush=True)
    return met


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("this benchmark needs a CUDA GPU; `meshfuser doctor` says what is missing")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, shape {list(GPU_SHAPE)}")
    cases = [(*case, dtype) for case in workloads(*GPU_SHAPE).items() for dtype in (torch.float32, torch.bfloat16)]
    print(f"{sum(measure(*case) for case in cases)} of {len(cases)} met both targets")


if __name__ == "__main__":
    main()
