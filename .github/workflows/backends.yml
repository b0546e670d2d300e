# Builds the pinned server on each platform, and checks that it has the backend that was asked for.
name: backends

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  build-and-run:
    name: ${{ matrix.name }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          - { name: Linux CPU, os: ubuntu-24.04, backend: cpu }
          - { name: macOS Metal, os: macos-15, backend: metal }
          - { name: macOS without Metal, os: macos-15, backend: cpu }
    env:
      BACKEND: ${{ matrix.backend }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install
        run: pip install '.[dev]'
      - name: Build
        run: |
          server=$(llamasup build --backend "$BACKEND")
          echo "SERVER=$server" >> "$GITHUB_ENV"
      - name: Smoke-test
        run: pytest tests/integration/test_backend.py --backend "$BACKEND" --server "$SERVER"
      - name: Assert that Metal is absent
        if: runner.os == 'macOS' && matrix.backend == 'cpu'
        run: |
          otool -L "$SERVER" > libraries.txt
          if grep -i metal libraries.txt; then exit 1; fi
