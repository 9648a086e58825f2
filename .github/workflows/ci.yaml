name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    # tests/deploy/run installs Debian's Prometheus and Chromium, as root.
    container:
      image: python:3.11-bookworm
      # The tests kill servers, so something must reap their orphans. Chromium and torch's
      # workers use shared memory.
      options: --init --shm-size=2g
    env:
      # The default build of torch is for CUDA, and is several GB larger. See docker/Dockerfile.
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
        with:
          # tests/compatibility runs the released commit, and skips those tests without it.
          fetch-depth: 0
          persist-credentials: false
      - name: Let git read a checkout that another user owns
        run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - name: Install ss, which the tests of the benchmarks use
        run: apt-get update -qq && apt-get install -qq --no-install-recommends iproute2
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
      - uses: actions/setup-node@v4
        with:
          node-version: 20
      - run: .ci/run
