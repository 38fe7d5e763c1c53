"""Everything that needs a GPU, in one command that works offline: `python -m scripts.gpu_report -o FOLDER`."""

import os
import time

STARTED = time.monotonic()  # the imports count against the time limit
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
