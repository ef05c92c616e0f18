"""On a private Ray's PYTHONPATH, gives it two GPUs, which are stand-ins.

Each rank writes what it was given to a file in $SEATS.
"""

import json
import os
import sys
from pathlib import Path


def install():
    os.environ["TRITON_INTERPRET"] = "1"
    from lockstep.kernels.gpu.simulated import stand_in
    from tests.gpu import ranks

    stand_in.install()
    from lockstep.workers.startup import gpu_start

    def open_gpu(index, extras, sound=gpu_start.open_gpu):
        seat = [index, os.environ["CUDA_VISIBLE_DEVICES"], os.environ["NCCL_SOCKET_IFNAME"]]
        Path(os.environ["SEATS"], str(os.getpid())).write_text(json.dumps(seat))
        return sound(index, extras)

    gpu_start.open_gpu = open_gpu
    started = ranks.quick_start()
    started.__enter__()
    return started


if "lockstep.cluster.on_ray.keeper" in sys.orig_argv:
    os.environ["RAY_OVERRIDE_RESOURCES"] = '{"GPU": 2}'
elif os.environ.get("RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES") and any(
    word.endswith("default_worker.py") for word in sys.orig_argv
):
    _for_good = install()
