name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-latest
    container: python:3.11-bookworm
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        torch: ["2.11.0", "2.13.0", "2.14.1"]
    steps:
      - uses: actions/checkout@v4
      - run: ci/run cpu -n auto
        env:
          TORCH_VERSION: ${{ matrix.torch }}

  # Off until the repository variable HARDWARE_LANES lists some of ["cuda", "rocm", "ascend"], as JSON.
  # Each lane needs a self-hosted runner with its name as a label. Forks' code never runs on those.
  hardware:
    if: vars.HARDWARE_LANES != '' && (github.event_name == 'push' || github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: [self-hosted, "${{ matrix.lane }}"]
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        lane: ${{ fromJSON(vars.HARDWARE_LANES || '["cuda", "rocm", "ascend"]') }}
    steps:
      - uses: actions/checkout@v4
      - run: ci/run "$LANE" -n 4
        env:
          LANE: ${{ matrix.lane }}
