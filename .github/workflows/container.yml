name: Container

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: container-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  smoke-test:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false

      - name: Make room for CUDA
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc

      - name: Build, with a small model baked in
        run: docker build --build-arg MODEL_NAME=HuggingFaceTB/SmolLM2-135M-Instruct -t prong .

      - name: Run a job on the CPU, with no network
        run: |
          docker run --rm --network none prong | tee answer.json
          jq -e '.output[0] | map(.index) == [0, 1, 2] and all(.text != "")' answer.json

      - name: Refuse a bad job
        run: |
          status=0
          docker run --rm --network none prong \
            python handler.py --test_input '{"input": {"promt": "Hi"}}' >error.json || status=$?
          test "$status" = 1
          jq -e '.error | startswith("promt")' error.json

      - name: Check what only a GPU would use
        run: |
          docker run --rm --network none prong sh -ec '
            echo "#include <Python.h>" | gcc $(python3-config --includes) -shared -x c -o /dev/null -
            find "$TRITON_CACHE_DIR" -name "*.cubin" | grep -q .'
