# A GitHub workflow that fails when the first steps of train.py show a fault.
name: Check training
on: [push, pull_request]
permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    env:
      WANDB_MODE: disabled  # The check guards your files, but does not stop uploads.
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install -r requirements.txt
      - run: lightning-finetune-check --steps 50 --output findings.json train.py
      - if: failure()
        uses: actions/upload-artifact@v4
        with:
          name: findings
          path: findings.json
