name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * *"

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-latest
    container: python:${{ matrix.python }}-bookworm
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        include:
          - { lane: oldest, python: "3.10" }
          - { lane: cpu, python: "3.11" }
          - { lane: newest, python: "3.13" }
          - { lane: sanitizers, python: "3.11" }
    steps:
      - uses: actions/checkout@v4
      - run: ci/run ${{ matrix.lane }} -n auto ${{ github.event_name == 'schedule' && '--full' || '' }}

  hiprtc:
    if: github.event_name == 'schedule'
    runs-on: ubuntu-latest
    container: python:3.11-bookworm
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - run: ci/run hiprtc -n auto

  # Off until the repository variable HARDWARE_LANES lists some of ["cuda", "rocm", "ascend"], as JSON.
  # Each lane needs a self-hosted runner with its name as a label. Forks' code never runs on those.
  hardware:
    if: vars.HARDWARE_LANES != '' && (github.event_name != 'pull_request' || github.event.pull_request.head.repo.full_name == github.repository)
    runs-on: [self-hosted, "${{ matrix.lane }}"]
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        lane: ${{ fromJSON(vars.HARDWARE_LANES || '["cuda", "rocm", "ascend"]') }}
    steps:
      - uses: actions/checkout@v4
      - run: ci/run "$LANE" -n 4 --full
        env:
          LANE: ${{ matrix.lane }}
      - if: matrix.lane == 'cuda' && github.event_name == 'schedule'
        run: ci/sanitize
