name: Wheels
on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
permissions:
  contents: read

jobs:
  wheels:
    runs-on: ${{ matrix.machine }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        machine: [ubuntu-24.04, ubuntu-24.04-arm]
        python: ["3.11", "3.12", "3.13", "3.14"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2
      # Each torch takes several GB.
      - run: make dist
        env:
          UV_NO_CACHE: "1"
      - name: Try the wheel, with no compiler
        run: |
          pip install torch==2.16.0 dist/rankgroups-*-cp3??-cp3??-*.whl
          RANKGROUPS_NO_COMPILE=1 rankgroups demo --engine native
      - name: Keep one copy of what every Python builds
        if: matrix.python != '3.12'
        run: rm dist/*-abi3-*.whl
      - name: Keep one source archive
        if: matrix.python != '3.12' || matrix.machine != 'ubuntu-24.04'
        run: rm dist/*.tar.gz
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.machine }}-${{ matrix.python }}
          path: dist

  # PyPI must list this workflow and its environment as a trusted publisher.
  publish:
    if: startsWith(github.ref, 'refs/tags/v')
    needs: wheels
    runs-on: ubuntu-24.04
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - name: Check that the tag is the version
        run: test -f "dist/rankgroups-${GITHUB_REF_NAME#v}.tar.gz"
      - uses: pypa/gh-action-pypi-publish@release/v1
