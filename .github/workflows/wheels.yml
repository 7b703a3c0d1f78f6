name: Wheels
on: [push, pull_request]
permissions:
  contents: read

jobs:
  wheels:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make dist
      - name: Try the wheel
        run: |
          pip install torch "$(echo dist/rankgroups-*.whl)[cuda]"
          rankgroups build --nccl
          rankgroups demo --engine native
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist
