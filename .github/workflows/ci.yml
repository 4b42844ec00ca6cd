name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  # Torch's builds without CUDA, which are a tenth of the size.
  PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu

jobs:
  check:
    name: ${{ matrix.name }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: lint and test, command: .ci/run }
          - { name: slow tests, command: make test-slow }
          - { name: oldest torch, command: make test TORCH=torch==2.11.0 }
          - { name: newest torch, command: make test TORCH=torch }
          - { name: Open MPI, command: make test MPI=system, packages: openmpi-bin libopenmpi3t64 }
          - { name: eight ranks, command: make test-ranks RANKS=8 }
          - { name: stand-ins for NCCL and CUDA graphs, command: make test-stand-ins }
          - { name: sanitizers, command: make sanitize }
          - { name: packages, command: make test-packages }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - if: matrix.packages
        run: sudo apt-get update -q && sudo apt-get install -qy ${{ matrix.packages }}
      - run: ${{ matrix.command }}
