name: Checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  checks:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    container:
      # .ci/run expects Debian and root. The ranks and the loader's workers need more shared memory than the default.
      image: python:3.11-bookworm
      options: --init --shm-size 4g
    env:
      # The runner has no GPU, and no room for torch's CUDA libraries.
      UV_TORCH_BACKEND: cpu
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Let git read the checkout as root
        run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run
