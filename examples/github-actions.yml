# For .github/workflows/ of a repository that holds quantize_fp8.py and a copy's MANIFEST.json.
# Together the two steps show that the published copy is what the recipe makes of the published source.
name: Prove the published copy

on:
  push:
  workflow_dispatch:
  schedule:
    - cron: "17 4 * * 1" # a published copy can change without a push here

permissions:
  contents: read

env:
  COPY: YOUR-ORG/clef-flash-fp8
  HF_TOKEN: ${{ secrets.HF_TOKEN }} # optional; it raises the Hub's rate limits

jobs:
  prove:
    runs-on: ubuntu-latest
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - run: pipx install uv
      # It takes seconds: the Hub's hashes answer for the weights. The manifest is ours, not the one in the copy.
      - name: The published copy has the manifest's files
        run: uv run quantize_fp8.py --verify "$COPY" --manifest MANIFEST.json
      # It needs disk for the copy alone: 12 GB for Clef-Flash.
      - name: The published source gives the manifest's files
        run: uv run quantize_fp8.py --reproduce MANIFEST.json --no-cache
