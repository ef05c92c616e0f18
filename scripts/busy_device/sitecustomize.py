"""On a private Ray's PYTHONPATH, gives it the timed GPU."""

import os
import sys
from pathlib import Path

if "lockstep.cluster.on_ray.keeper" in sys.orig_argv:
    os.environ["RAY_OVERRIDE_RESOURCES"] = '{"GPU": 1}'
elif os.environ.get("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"):
    import timed_gpu

    _kept = timed_gpu.install(Path(os.environ["TIMED_GPU_LOG"]))
