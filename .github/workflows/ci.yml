name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    # The scripts in .ci/ install Debian's packages, and the tests need namespaces, cgroups and CRIU.
    container:
      image: debian:12
      options: --privileged --init --shm-size 4g
    steps:
      - name: Install what the next steps need
        run: |
          apt-get update -qq
          apt-get install -y -qq --no-install-recommends bzip2 ca-certificates curl git sudo
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Install micromamba, which .ci/ uses for Kubernetes and Python 3.12
        uses: mamba-org/setup-micromamba@v2
        with:
          micromamba-binary-path: /usr/local/bin/micromamba
          init-shell: none
      - name: Lint and test
        run: |
          sudo git config --system --add safe.directory "$GITHUB_WORKSPACE"
          sudo .ci/run
