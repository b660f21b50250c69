# Lint and the quick tests, by the commands that a contributor uses. `.ci/run` has the longer tests.
name: Checks

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1" # on Mondays, against the newest libraries
  workflow_dispatch:
    inputs:
      newest:
        description: Use the newest libraries, and not the lock file's
        type: boolean

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    name: ${{ matrix.command }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        command: [lint, test]
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: requirements-dev.txt
      - name: Move the lock file to the newest libraries
        if: github.event_name == 'schedule' || inputs.newest
        run: |
          python quickstart.py lock --upgrade
          git diff --unified=0 requirements-dev.txt
      - run: python quickstart.py ${{ matrix.command }}
