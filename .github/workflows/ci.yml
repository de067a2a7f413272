name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  lint:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install 1.100 --profile default && rustup default 1.100
      - run: scripts/lint.sh

  # Never put DYLD_INSERT_LIBRARIES in `env`: these Macs run without SIP, so their arm64e shell
  # would try to load the library and die.
  test:
    strategy:
      fail-fast: false
      matrix:
        runner: [macos-15, macos-26, macos-15-intel, ubuntu-24.04]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install Rust
        run: rustup toolchain install 1.100 --profile minimal && rustup default 1.100
      - name: Install Rosetta
        if: runner.os == 'macOS' && runner.arch == 'ARM64'
        run: arch -x86_64 /usr/bin/true || sudo softwareupdate --install-rosetta --agree-to-license
      - name: Run cmake on the pool
        run: scripts/smoke-cmake.sh
      - name: Build the release archives, which the tests then install from
        run: scripts/package.sh
      - name: Test
        run: TINYMEMMGR_TEST_DISTRIBUTION=1 scripts/test.sh
      - name: Benchmark against Apple's allocator and mimalloc
        if: runner.os == 'macOS' && !cancelled()
        run: |
          scripts/bench.sh --rows quick --allocators system,mimalloc --markdown "$RUNNER_TEMP/bench.md"
          cat "$RUNNER_TEMP/bench.md" >>"$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with:
          name: archives-built-on-${{ matrix.runner }}
          path: |
            dist/*.tar.gz
            dist/SHA256SUMS
          if-no-files-found: error

  # Linux links the macOS archive with zig, so the job above has run none of its bytes on a Mac.
  cross-built:
    needs: test
    if: ${{ !cancelled() }}
    strategy:
      fail-fast: false
      matrix:
        runner: [macos-15, macos-26, macos-15-intel]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v4
        with:
          name: archives-built-on-ubuntu-24.04
          path: archives
      - name: Install Rosetta
        if: runner.arch == 'ARM64'
        run: arch -x86_64 /usr/bin/true || sudo softwareupdate --install-rosetta --agree-to-license
      - name: Unpack the archive where the tests look for the library and the command
        run: |
          mkdir -p dist/macos
          cp archives/tinymemmgr-*-macos.tar.gz dist
          tar -xzf dist/tinymemmgr-*-macos.tar.gz -C dist/macos --strip-components=1
      - run: dist/macos/tinymemmgr doctor
      - name: Test it, inserted and linked into a hardened app
        run: |
          pip install pytest lief
          pytest tests/darwin/test_real_mac.py tests/darwin/test_runtime.py tests/test_linked.py
      - name: Run cmake on the pool
        run: scripts/smoke-cmake.sh "$PWD/dist/macos/tinymemmgr"
