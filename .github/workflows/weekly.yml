name: Weekly
on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:
permissions:
  contents: read

jobs:
  check:
    name: ${{ matrix.command }}
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        command:
          - make test-torches TORCH_VERSIONS=2.10.0
          - make test-torches TORCH_VERSIONS=2.11.0
          - make test-torches TORCH_VERSIONS=2.12.1
          - make test-torches TORCH_VERSIONS=2.13.0
          - make test-torches TORCH_VERSIONS=2.14.1
          - make test-torches TORCH_VERSIONS=2.15.0
          - make test-python CXX=clang++
          - make test-asan
          - make test-tsan
          - make test-arm
          - make test-python PIP_FLAGS='--pre --extra-index-url https://download.pytorch.org/whl/nightly/cu132'
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
      - run: |
          sudo apt-get update
          sudo apt-get install -y clang g++-aarch64-linux-gnu qemu-user-static
      # The tests across hosts make network namespaces.
      - run: sudo --preserve-env env "PATH=$PATH" CI=true ${{ matrix.command }}
