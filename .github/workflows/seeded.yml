name: Seeded tests

# The tests that draw their cases from a seed, with many more cases than CI runs.
on:
  schedule:
    - cron: "17 3 * * 0"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  seeded:
    runs-on: ubuntu-latest
    timeout-minutes: 330
    env:
      CASES: 300
      HISTORIES: 50
      SEED: ${{ github.run_number }}000
    steps:
      - uses: actions/checkout@v6
      - uses: astral-sh/setup-uv@v7
      - uses: mamba-org/setup-micromamba@v3
        with:
          environment-name: tools
          create-args: minio-server
      - run: uv run pytest -m seeded --timeout 0
        shell: bash -el {0}
