"""A GPU made of Triton's interpreter and the host's memory. Only child processes import this."""

import threading
from collections import Counter
from contextlib import nullcontext

import numpy as np
import torch
import triton.language as tl
from torch.utils._python_dispatch import TorchDispatchMode
from triton.language.extra import libdevice
from triton.runtime import interpreter

from lockstep.kernels.checks.speed import wall_seconds
from lockstep.kernels.gpu import device
from lockstep.workers import collectives

_capturing = threading.local()


def _deferred(call):
    """Within a capture, note the call and its arguments in place of making it."""

    def wrapper(*args, **kwargs):
        calls = getattr(_capturing, "calls", None)
        if calls is None:
            return call(*args, **kwargs)
        calls.append(lambda: call(*args, **kwargs))
        return None

    return wrapper


class _Recorder(TorchDispatchMode):
    """As in a CUDA capture, torch allocates now and computes at each replay."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        if op.is_view or "empty" in name:
            return op(*args, **kwargs)
        assert op._schema.is_mutable, f"{name} in a capture: the stand-in cannot replay it"
        _deferred(op)(*args, **kwargs)
        return args[0]


class StandInGpu:
    name, architecture, processors, shared_memory = "stand-in", 90, 8, 227 << 10
    where, total = torch.device("cpu"), 4 << 30

    def __init__(self, index=0):
        self.counts = Counter()

    current = staticmethod(nullcontext)
    seconds = staticmethod(wall_seconds)

    def memory(self):
        return self.total, self.total

    def release_unused(self):
        pass

    def pinned(self, size):
        return torch.empty(size, dtype=torch.uint8)

    def synchronize(self):
        assert getattr(_capturing, "calls", None) is None, "a wait within a capture"
        self.counts["waits"] += 1

    def graph_pool(self):
        return None

    def capture(self, work, pool):
        calls = _capturing.calls = []
        try:
            with _Recorder():
                result = work()
        finally:
            _capturing.calls = None

        def replay():
            self.counts["replays"] += 1
            for call in calls:
                call()

        return replay, result

    def describe(self):
        return self.name


def widen(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def chain(a, b, total):
    """As a tensor core: each output adds sixteen exact products at a time, in order along K."""
    a, b = widen(a).astype(np.float64), widen(b).astype(np.float64)
    for k in range(0, len(b), 16):
        total = (total + np.einsum("mk,kn->mn", a[:, k : k + 16], b[k : k + 16])).astype(np.float32)
    return total


def _mend_interpreter():
    """What it gets wrong or lacks."""
    builder, handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
    builder.create_dot = lambda _, a, b, c, *__: handle(chain(a.data, b.data, c.data), tl.float32)

    # It would give a broadcast comparison the type of what was compared.
    builder.create_splat = lambda _, to, x: handle(
        np.full(to.shape, x.data.flat[0]), x.dtype.scalar
    )

    cast = builder.cast_impl

    def rounding_cast(self, source, to):
        if (source.dtype.scalar, to.scalar) == (tl.bfloat16, tl.float32):
            return handle(widen(source.data), tl.float32)
        if (source.dtype.scalar, to.scalar) != (tl.float32, tl.bfloat16):
            return cast(self, source, to)
        bits = source.data.view(np.uint32)
        nearest = np.where(np.isnan(source.data), 0x7FFF, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)
        return handle(nearest.astype(np.uint16), tl.bfloat16)

    builder.cast_impl = rounding_cast
    libdevice.float2ll_rn = lambda x: tl.tensor(
        handle(np.rint(x.handle.data).astype(np.int64), tl.int64), tl.block_type(tl.int64, x.shape)
    )


def _hurry_interpreter():
    """Most of its time goes on patching the language for each call, and on building types."""
    types, make_type = {}, tl.block_type.__init__
    tensors, make_tensor = {}, tl.tensor.__init__

    def known_type(self, element, shape):
        key = element.name, *map(int, shape)
        if key not in types:
            make_type(self, element, shape)
            types[key] = dict(vars(self))
        vars(self).update(types[key])

    def known_tensor(self, handle, type):
        if type.name not in tensors:
            make_tensor(self, None, type)
            tensors[type.name] = dict(vars(self))
        vars(self).update(tensors[type.name], handle=handle)

    tl.block_type.__init__, tl.tensor.__init__ = known_type, known_tensor
    scopes, patch = {}, interpreter._patch_lang

    def patch_once(function):
        if function.__module__ not in scopes:
            scopes[function.__module__] = patch(function)
        return interpreter._LangPatchScope()

    interpreter._patch_lang = patch_once
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(
        sanitize_overflow=False
    )


def install():
    _mend_interpreter()
    _hurry_interpreter()
    # The interpreter has one program counter for all threads.
    lock, run = threading.Lock(), interpreter.InterpretedFunction.run

    def run_alone(*args, **kwargs):
        with lock, np.errstate(all="ignore"):
            return run(*args, **kwargs)

    interpreter.InterpretedFunction.run = _deferred(run_alone)
    interpreter.GridExecutor._init_args_hst = lambda _, args, kwargs: (args, kwargs)
    interpreter.GridExecutor._restore_args_dev = lambda *_: None

    class Gloo:
        """With NCCL's constructor, and collectives that a capture can hold."""

        class Options:
            pass

        def __init__(self, store, rank, size, _):
            gloo = torch.distributed.ProcessGroupGloo
            options = gloo._Options()
            options._devices = [gloo.create_device(hostname="127.0.0.1")]
            self._group, self.counts = gloo(store, rank, size, options), Counter()

        def __getattr__(self, name):
            def call(*args):
                self.counts[name] += 1
                collectives._finish(getattr(self._group, name)(*args))

            return _deferred(call)

    torch.distributed.ProcessGroupNCCL = Gloo
    torch.cuda.set_device, torch.cuda.device_count = lambda _: None, lambda: 8
    device.Gpu = StandInGpu

    # With this, `torch.empty` is NaN or the largest integer, so that a stray read shows.
    torch.use_deterministic_algorithms(True)
    torch.set_num_threads(1)
