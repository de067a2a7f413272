name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  build:
    strategy:
      matrix:
        include:
          - { platform: macos, runner: macos-26 }
          - { platform: linux-x86_64, runner: ubuntu-24.04 }
          - { platform: linux-aarch64, runner: ubuntu-24.04-arm }
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
      - run: rustup toolchain install 1.100 --profile minimal && rustup default 1.100
      - name: Check that the tag is the version in Cargo.toml
        run: test "$GITHUB_REF_NAME" = "v$(cargo pkgid -p tinymemmgr-cli | sed 's/.*[#@]//')"
      - run: scripts/package.sh ${{ matrix.platform }}
      - name: Run the self-test from the archive
        run: |
          tar -xzf dist/tinymemmgr-*.tar.gz -C "$RUNNER_TEMP" --strip-components=1
          "$RUNNER_TEMP/tinymemmgr" doctor
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.platform }}
          path: dist/tinymemmgr-*.tar.gz
          if-no-files-found: error

  publish:
    needs: build
    runs-on: ubuntu-24.04
    timeout-minutes: 10
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
      - run: sha256sum tinymemmgr-*.tar.gz >SHA256SUMS
      - name: Publish the archives and their checksums
        env:
          GH_TOKEN: ${{ github.token }}
        run: >-
          gh release create "$GITHUB_REF_NAME" tinymemmgr-*.tar.gz SHA256SUMS
          --repo "$GITHUB_REPOSITORY" --verify-tag --title "tinymemmgr ${GITHUB_REF_NAME#v}"
          --notes "CHANGELOG.md, in each archive, has the changes and the upgrade steps."
