# A GitHub Actions workflow that holds an exported graph to its spec. Copy it to .github/workflows/.
name: Validate the model

on: [pull_request]

permissions:
  contents: read

jobs:
  validate:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
      - name: Install
        run: pip install -r requirements.txt # lists blockc by its git URL
      - name: Export
        run: python export.py build/model.onnx # your own step
      - name: Validate
        run: >
          blockc validate build/model.onnx --spec model.yaml
          --fail-on unfused-attention,baked-shapes,no-mask
          --junit build/reports/blockc.xml --markdown "$GITHUB_STEP_SUMMARY"
      - name: Keep the report, and any input that reproduces a failure
        if: ${{ !cancelled() }}
        uses: actions/upload-artifact@v4
        with:
          name: blockc
          path: |
            build/reports
            build/failures
