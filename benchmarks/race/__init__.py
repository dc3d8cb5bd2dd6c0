"""Races Quantir against the other ways of running a model on a CPU.

`models` and `inputs` say what is raced, `prepare` quantizes it once for each tool, `runners` says how each
tool compiles and runs it, `worker` holds one runner in one process, and `results` judges and draws.
"""

import os

# OpenVINO, NNCF and ONNX Runtime report usage to their makers unless these are set before they are imported.
os.environ.update(CI="true", NNCF_CI="1", ORT_DISABLE_TELEMETRY="1")
