name: Lint
on: [push, pull_request]
permissions:
  contents: read

jobs:
  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make lint docs
      - run: |
          go install github.com/rhysd/actionlint/cmd/actionlint@latest
          PATH="$(go env GOPATH)/bin:$PATH" make lint-workflows
