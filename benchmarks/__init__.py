"""Benchmarks of blockc beside its peers. Importing this package turns the peers' telemetry off."""

import os
import sys

os.environ.update(ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
os.environ.update(TRANSFORMERS_VERBOSITY="error")
# OpenVINO uses a stub when its telemetry package does not import.
sys.modules["openvino_telemetry"] = None
