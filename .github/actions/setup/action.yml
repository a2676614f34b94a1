name: Set up fill-comment-fields
description: Installs the locked dependencies and puts the command on the PATH.
runs:
  using: composite
  steps:
    - uses: astral-sh/setup-uv@v7
      with:
        python-version: "3.11"
    - shell: bash
      run: |
        uv sync --locked --no-dev
        echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
