name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.14"]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: .ci/constraints.txt
      # Ubuntu restricts the user namespaces in which the agents' tests run without a network.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run
        env:
          # Set this repository variable to PyTorch's CPU index. Without it, the CUDA build runs on the CPU.
          PIP_EXTRA_INDEX_URL: ${{ vars.TORCH_CPU_INDEX }}
