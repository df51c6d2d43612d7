# A GitHub Actions workflow: copy it to .github/workflows/. It fails a pull request whose model gives other outputs
# than the base branch's, or is not shown to be within 5% of its time. Both run in turns, so the runner's drift cancels.
name: Regression gate
on:
  pull_request:
  push:
    branches: [main]
permissions:
  contents: read

env:
  MODEL: models/model.onnx
  # Where pip finds Lockstep: a wheel in your repository, or a git URL with a commit. Write it here, since
  # a pull request from a fork gets neither the repository's variables nor its secrets.
  LOCKSTEP: new/tools/lockstep_bench-0.3.0-py3-none-any.whl

jobs:
  # A cache that a pull request saves serves only that one. One that the main branch saves serves them all.
  cache:
    if: github.event_name == 'push'
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with: { lfs: true, path: new }
      - uses: actions/setup-python@v5
        with: { python-version: "3.12" }
      - uses: actions/cache@v4
        with: { path: ~/.cache/lockstep, key: "lockstep-${{ env.LOCKSTEP }}" }
      - run: pip install "$LOCKSTEP"
      - name: Install the engine
        run: lockstep run ops:matmul -b onnxruntime --iterations 1 --launcher local

  gate:
    if: github.event_name == 'pull_request'
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
        with: { lfs: true, path: new }
      - uses: actions/checkout@v4
        with: { lfs: true, path: old, ref: "${{ github.base_ref }}" }
      - uses: actions/setup-python@v5
        with: { python-version: "3.12" }
      - uses: actions/cache/restore@v4
        with: { path: ~/.cache/lockstep, key: "lockstep-${{ env.LOCKSTEP }}" }
      - run: pip install "$LOCKSTEP"
      - name: Gate
        run: >-
          lockstep run "old/$MODEL" -b old=onnxruntime -b "new=onnxruntime:model=new/$MODEL"
          --max-slowdown 5 --launcher local --out results
      - name: Summary
        if: ${{ !cancelled() }}
        run: lockstep report results >> "$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: ${{ !cancelled() }}
        with: { name: lockstep-report, path: results }
