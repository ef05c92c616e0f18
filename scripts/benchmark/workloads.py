"""What is measured, and the most that the machine could give."""

import json
import random
import statistics
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from lockstep.api.config.engine_args import EngineArgs
from lockstep.cluster.model import find_model
from lockstep.kernels.cpu.backend import wants_compact_weights
from lockstep.workers.model.sharding import Shard


@dataclass(frozen=True)
class Workload:
    name: str
    requests: int
    prompt: int
    generated: int

    @property
    def counted(self) -> int:
        return self.requests * (self.generated if self.generated > 1 else self.prompt)

    def prompts(self, rng: random.Random, vocabulary: int) -> list[list[int]]:
        return [rng.choices(range(3, vocabulary), k=self.prompt) for _ in range(self.requests)]


WORKLOADS = {
    w.name: w
    for w in (Workload("W1", 1, 32, 128), Workload("W2", 32, 128, 128), Workload("W3", 1, 1024, 1))
}


@dataclass(frozen=True)
class Ceilings:
    flops: float
    read_rate: float


class Machine:
    """Its ceilings are medians, as the engines' figures are, since other tenants move both."""

    def __init__(self, cores: int) -> None:
        self.cores, self.readings = cores, list[tuple[float, float]]()
        self._folder = tempfile.TemporaryDirectory()
        self._program = Path(self._folder.name, "ceilings")
        source = Path(__file__).with_name("ceilings.cpp")
        subprocess.check_call(
            ["c++", "-O3", "-march=native", "-pthread", source, "-o", self._program]
        )
        lines = json.loads(subprocess.check_output(["lscpu", "--json"]))["lscpu"]
        fields = {line["field"].rstrip(":"): line["data"] for line in lines}
        family = f" (family {fields['CPU family']})" if "CPU family" in fields else ""
        self.processor = fields.get("Model name", "unknown processor") + family

    def measure(self) -> None:
        flops, rate = map(float, subprocess.check_output([self._program, str(self.cores)]).split())
        self.readings.append((flops, rate))

    def ceilings(self, last: int = 0) -> Ceilings:
        """From the last few readings, or from all."""
        return Ceilings(*map(statistics.median, zip(*self.readings[-last:], strict=True)))


class Costs:
    """What a model must read and compute."""

    def __init__(self, model: str, arithmetic: int, quantization: str | None = None) -> None:
        self.spec = spec = find_model(EngineArgs(model, quantization=quantization)).spec
        shard, table = Shard(spec), spec.vocab_size * spec.hidden_size
        self.kv_bytes = shard.kv_bytes_per_token(arithmetic)
        used = shard.active_weights - (0 if spec.tied_embeddings else table)
        held = sum(part.elements for part in shard.parts().values())
        self.narrowed = 0.75 if wants_compact_weights() and not quantization else 1
        self.read_bytes = shard.weight_bytes * self.narrowed * used / held
        # A weight takes two operations.
        self._head_flops, self._layer_flops = 2 * table, 2 * (used - table)

    def ceiling(self, workload: Workload, machine: Ceilings) -> float:
        """In the workload's counted tokens a second: by reading for W1, and by FLOPs otherwise."""
        if workload.name == "W1":
            return machine.read_rate / self.read_bytes
        rows, spec = workload.prompt + workload.generated - 1, self.spec
        recurrent = sum(layer.mixer == "delta" for layer in spec.layers)
        attending = len(spec.layers) - recurrent
        attention = 4 * attending * spec.heads * spec.head_dim * rows * (rows + 1) / 2
        if spec.delta:  # An element of a state takes seven operations for each token.
            attention += 7 * recurrent * rows * spec.delta.heads * spec.delta.head.state_words
        flops = rows * self._layer_flops + workload.generated * self._head_flops + attention
        return machine.flops / (workload.requests * flops) * workload.counted
