# A push to release/v1.2.3 or release/v1.2.3-rc.1 builds packages of that version.
name: Release

on:
  push:
    branches: ["release/v*"]

permissions:
  contents: read

jobs:
  contracts:
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # The check reads the last release's commit.
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: make breaking

  packages:
    needs: contracts
    runs-on: ubuntu-latest
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - name: Build with the branch's version
        run: |
          VERSION=${GITHUB_REF_NAME#release/v}
          VERSION=${VERSION:?the branch names no version} make dist
      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: dist/
          if-no-files-found: error
