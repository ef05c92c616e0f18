"""One NVIDIA GPU. Every call into the CUDA runtime, but for launches and NCCL, is here."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch

T = TypeVar("T")

_cuda: Any = torch.cuda


class Gpu:
    def __init__(self, index: int) -> None:
        if index >= (count := _cuda.device_count()):
            raise ValueError(f"GPU {index} is needed, and PyTorch {torch.__version__} sees {count}")
        properties = _cuda.get_device_properties(index)
        self.name: str = properties.name
        self.architecture: int = 10 * properties.major + properties.minor
        if self.architecture < 80:
            raise ValueError(
                f"the {self.name} is sm{self.architecture}; bf16 tensor cores need sm80 or later"
            )
        self.processors: int = properties.multi_processor_count
        self.shared_memory: int = properties.shared_memory_per_block_optin
        self.where = torch.device("cuda", index)
        _cuda.set_device(index)

    def current(self) -> AbstractContextManager[Any]:
        """Triton launches on the calling thread's device, and any thread may run a step."""
        context: AbstractContextManager[Any] = _cuda.device(self.where)
        return context

    def memory(self) -> tuple[int, int]:
        """Free and total bytes. What PyTorch keeps for reuse is not free."""
        free, total = _cuda.mem_get_info(self.where)
        return free, total

    def release_unused(self) -> None:
        _cuda.empty_cache()

    def pinned(self, size: int) -> torch.Tensor:
        """Host bytes. PyTorch hands them out again only once the copies that use them are done."""
        return torch.empty(size, dtype=torch.uint8, pin_memory=True)

    def synchronize(self) -> None:
        _cuda.current_stream(self.where).synchronize()

    def mark(self) -> Any:
        """An event after all that has been launched, with `query` and `synchronize`."""
        return _cuda.current_stream(self.where).record_event()

    def graph_pool(self) -> object:
        """Working memory for graphs that never run at once."""
        return _cuda.graph_pool_handle(), _cuda.Stream(self.where)

    def capture(self, work: Callable[[], T], pool: Any) -> tuple[Callable[[], None], T]:
        """A function that repeats the launches of `work`, and the tensors that it then fills."""
        graph, (memory, stream) = _cuda.CUDAGraph(), pool
        # Other threads, NCCL's watchdog among them, may call CUDA meanwhile.
        with _cuda.graph(graph, memory, stream, capture_error_mode="thread_local"):
            result = work()
        return graph.replay, result

    def seconds(self, work: Callable[[], object], repeats: int = 20) -> float:
        """The device's time for one call, without Python's. The best of five rounds."""

        def repeated() -> None:
            for _ in range(repeats):
                work()

        work()
        replay, _ = self.capture(repeated, self.graph_pool())
        rounds = []
        for _ in range(5):
            start, end = _cuda.Event(enable_timing=True), _cuda.Event(enable_timing=True)
            start.record()
            replay()
            end.record()
            end.synchronize()
            rounds.append(float(start.elapsed_time(end)))
        return min(rounds) / 1000 / repeats

    def describe(self) -> str:
        return (
            f"{self.name}, sm{self.architecture}, {self.processors} multiprocessors, "
            f"{self.memory()[1] / 2**30:.1f} GiB, CUDA {torch.version.cuda}, "
            f"NCCL {'.'.join(map(str, _cuda.nccl.version()))}"
        )
