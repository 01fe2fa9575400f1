name: gradlint
description: Find PyTorch code that silently cuts the autograd graph
branding:
  icon: scissors
  color: orange

inputs:
  paths:
    description: The files and folders to check, one a line.
    default: "."
  args:
    description: More arguments for `gradlint check`, quoted as in a shell, such as `--baseline gradlint-baseline.json`.
    default: ""
  output-format:
    description: One of github, full, concise, json, sarif, gitlab and junit.
    default: github
  output-file:
    description: Where to write the report. By default it goes to the log.
    default: ""
  working-directory:
    description: The folder to run in.
    default: "."
  python-version:
    description: The Python that runs gradlint, 3.11 or later. It need not be the project's, and is not put on PATH.
    default: "3.13"

runs:
  using: composite
  steps:
    - id: python
      uses: actions/setup-python@v6
      with:
        python-version: ${{ inputs.python-version }}
        update-environment: false

    # Inputs reach the scripts through the environment, never through their text, so that they stay data.
    - name: Install gradlint
      shell: bash
      env:
        PYTHON: ${{ steps.python.outputs.python-path }}
      run: |
        "$PYTHON" -m venv --clear "$RUNNER_TEMP/gradlint"
        scripts="$RUNNER_TEMP/gradlint/bin"
        [ -d "$scripts" ] || scripts="$RUNNER_TEMP/gradlint/Scripts"
        "$scripts/python" -m pip install --quiet --disable-pip-version-check "$GITHUB_ACTION_PATH"

    - name: Run gradlint check
      shell: bash
      working-directory: ${{ inputs.working-directory }}
      env:
        CHECK_PATHS: ${{ inputs.paths }}
        CHECK_ARGS: ${{ inputs.args }}
        CHECK_FORMAT: ${{ inputs.output-format }}
        CHECK_FILE: ${{ inputs.output-file }}
      run: |
        scripts="$RUNNER_TEMP/gradlint/bin"
        [ -d "$scripts" ] || scripts="$RUNNER_TEMP/gradlint/Scripts"
        "$scripts/python" -I - <<'PYTHON'
        import os, shlex, subprocess, sys

        given = os.environ
        command = [sys.executable, "-I", "-m", "gradlint", "check", "--output-format", given["CHECK_FORMAT"]]
        command += ["--output-file", given["CHECK_FILE"]] if given["CHECK_FILE"] else []
        paths = [line.strip() for line in given["CHECK_PATHS"].splitlines() if line.strip()]
        sys.exit(subprocess.call([*command, *shlex.split(given["CHECK_ARGS"]), "--", *paths]))
        PYTHON
