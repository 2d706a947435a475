name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  checks:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip download --no-deps --dest "$RUNNER_TEMP/cpu" --index-url https://download.pytorch.org/whl/cpu torch==2.13.0
      - run: PIP_FIND_LINKS="$RUNNER_TEMP/cpu" bash .ci/run
