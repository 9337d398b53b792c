"""Speed and recall beside Faiss and plain PyTorch. Run `python -m benchmarks --help`."""

import os

os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler would announce each start and stop.
