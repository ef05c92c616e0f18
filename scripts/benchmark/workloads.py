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

    def __init__(self, model: str, arithmetic: int) -> None:
        self.spec = spec = find_model(EngineArgs(model)).spec
        shard, table = Shard(spec), 2 * spec.vocab_size * spec.hidden_size
        self.weight_bytes, self.kv_bytes = shard.weight_bytes, shard.kv_bytes_per_token(arithmetic)
        self.read_bytes = shard.weight_bytes - (0 if spec.tied_embeddings else table)
        # A weight has two bytes, and takes two operations.
        self._head_flops, self._layer_flops = table, self.read_bytes - table

    def ceiling(self, workload: Workload, machine: Ceilings) -> float:
        """In the workload's counted tokens a second: by reading for W1, and by FLOPs otherwise."""
        if workload.name == "W1":
            return machine.read_rate / self.read_bytes
        rows, spec = workload.prompt + workload.generated - 1, self.spec
        attention = 4 * len(spec.layers) * spec.heads * spec.head_dim * rows * (rows + 1) / 2
        flops = rows * self._layer_flops + workload.generated * self._head_flops + attention
        return machine.flops / (workload.requests * flops) * workload.counted
