name: Tests
on: [push, pull_request]
permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        torch: [torch, torch==2.9.1]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make modules rocm-build test-rust TORCH='${{ matrix.torch }}'
      # The tests across hosts make network namespaces.
      - run: sudo env "PATH=$PATH" CI=true make test-python

  slurm:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    container:
      image: rust:1-bookworm
      options: --privileged
    steps:
      - uses: actions/checkout@v4
      - run: |
          apt-get update
          apt-get install -y --no-install-recommends python3-dev python3-venv \
            iproute2 slurm-wlm munge mpich openmpi-bin
      - run: make test-slurm
