name: GPU

on: workflow_dispatch

permissions:
  contents: read

jobs:
  check:
    name: ${{ matrix.part }}
    # Its python3 needs the packages that docs/cuda.md lists for `make test-gpu`.
    runs-on: [self-hosted, gpu]
    timeout-minutes: 20
    strategy:
      fail-fast: false
      max-parallel: 1
      matrix:
        part: [nccl, kernels, frontends, models, faults, speed]
    steps:
      - uses: actions/checkout@v5
      - run: make test-gpu-${{ matrix.part }}
