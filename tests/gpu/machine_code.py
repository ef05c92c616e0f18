"""Runs the backend's own launches through Triton's compiler, for a GPU that is not there.

Only child processes import this.
"""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from unittest import mock

import triton

from lockstep.cluster.doctor.full.rehearsal import start_dry_run
from lockstep.cluster.doctor.full.steps.binaries import one_layer
from lockstep.kernels.checks.known_answer import _sample_batch
from lockstep.kernels.gpu.backend import GpuBackend
from lockstep.kernels.gpu.device import Gpu
from lockstep.kernels.gpu.simulated.dry_run import CHIPS, recording
from lockstep.workers.step.graphs import padding


@dataclass(frozen=True)
class Compiled:
    kernel: str
    constants: dict
    shared: int
    tensor_columns: int  # of sm100's tensor memory
    registers: int
    stack: int
    warnings: list
    code: dict  # by stage: "ttgir" is after all of Triton's passes, then "llir", "ptx" and "cubin"

    def __repr__(self):
        return f"{self.kernel} {self.constants}"

    def dots(self):
        """Each dot's depth, and whether it starts from zero."""
        ir = self.code["ttgir"]
        zeros = re.findall(r"(%\S+) = arith\.constant dense<0\.0+e\+00>", ir)
        found = re.findall(r"\.(dot|warp_group_dot|tc_gen5_mma) (%.*?) : [\w!.]+<\d+x(\d+)x", ir)
        for kind, operands, depth in found:
            names = re.findall(r"%[\w#]+", operands)
            # tcgen05 adds to tensor memory, unless its fourth operand says to overwrite that.
            yield int(depth), names[3] == "%false" if kind == "tc_gen5_mma" else names[2] in zeros

    def float_sums(self):
        """The length of the axis of each reduction that adds floats."""
        pattern = r'"tt\.reduce"\(.*?<\{axis = (\d+).*?\n(.*?)\}\) : \(tensor<([\dx]+)x'
        found = re.findall(pattern, self.code["ttgir"], re.DOTALL)
        return [int(shape.split("x")[int(axis)]) for axis, body, shape in found if "addf" in body]

    def departures(self):
        """The ways in which this code could round otherwise than the definition does."""
        ptx, llir = self.code["ptx"], self.code["llir"]
        # LLVM keeps the fmas that it is given, and may make more. ptxas may fuse what lacks `.rn`.
        given = re.findall(r"call (?:<(\d+) x )?\S+ @llvm\.(?:nvvm\.)?(?:fma|fmuladd)\.", llir)
        made = re.findall(r"\bfma\.rn\S*?\.f(?:32|64)(?:x(2))?\s", ptx)
        fused = sum(int(lanes or 1) for lanes in made) > sum(int(lanes or 1) for lanes in given)
        kinds = {
            "a dot that continues a sum": not all(from_zero for _, from_zero in self.dots()),
            "a sum whose order is the layout's": set(self.float_sums()) - {2},
            "a float atomic": re.search(r"\b(?:atom|red)\.\S*\.b?f(?:16|32|64)", ptx),
            "a flush": ".ftz" in ptx,
            "an approximation": re.search(r"\.approx|div\.full|\.tf32", ptx),
            "a contraction": fused or re.search(r"\s(?:add|sub|mul|mad)\.f(?:32|64)", ptx),
        }
        return {kind for kind, found in kinds.items() if found}

    def copies_in_flight(self):
        """The fewest groups of copies that the dot's loop leaves unfinished as it waits."""
        loop = re.search(r"scf\.for.*\n {4}\}", self.code["ttgir"], re.DOTALL)[0]
        return min(map(int, re.findall(r"ttg\.async_wait %.*?num = (\d+)", loop)), default=0)

    def inner_loop(self):
        """The SASS of the shortest loop that has MMAs, and the longest part that it can skip."""
        sass = _read_cubin(self.code["cubin"], triton.knobs.nvidia.nvdisasm.path, "-c")
        code, labels = [], {}
        for line in sass.splitlines():
            if line.startswith(".L_"):
                labels[line.strip(": ")] = len(code)
            elif re.match(r"\s+/\*[0-9a-f]{4,}\*/", line):
                code.append(line)
        targets = (re.search(r"BRA.*\((\.L_\w+)\)", line) for line in code)
        jumps = [(at + 1, labels[to[1]]) for at, to in enumerate(targets) if to]
        loops = [(to, at) for at, to in jumps if to < at and "MMA" in "".join(code[to:at])]
        begin, end = min(loops, key=lambda loop: loop[1] - loop[0])
        skips = [code[at:to] for at, to in jumps if begin < at < to <= end]
        return code[begin:end], max(skips, key=len, default=[])


def _read_cubin(cubin, *command):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.run(
            [*command, file.name], capture_output=True, text=True, check=True
        ).stdout


def _compile(binary):
    compiled, warnings = binary.compile()
    usage = _read_cubin(compiled.asm["cubin"], triton.knobs.nvidia.cuobjdump.path, "-res-usage")
    used = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    memory = compiled.metadata.shared, compiled.metadata.tmem_size or 0
    return Compiled(binary.kernel, binary.constants, *memory, *used, warnings, compiled.asm)


def launches(architecture, work, grids=None):
    """Every distinct binary that `work(backend)` would launch, by its key.

    `grids` gathers the kernel and the grid of each launch.
    """
    start_dry_run(CHIPS[architecture])

    def within_limits(function, *args, grid, run=triton.JITFunction.run, **options):
        assert min(grid) > 0 and grid[0] < 1 << 31 and max(grid[1:], default=0) < 1 << 16, grid
        if grids is not None:
            grids.append((function.__name__, grid))
        return run(function, *args, grid=grid, **options)

    with recording() as found, mock.patch.object(triton.JITFunction, "run", within_limits):
        work(GpuBackend(Gpu(0)))
    return found


def binaries(architecture, work, kernels=None):
    found = launches(architecture, work).values()
    return [_compile(binary) for binary in found if not kernels or binary.kernel in kernels]


def serve(backend, spec, ranks, steps, whole_experts=False):
    """The last rank's launches for steps of the given rows, sequences and blocks a sequence."""
    decoder = one_layer(backend, spec, ranks, whole_experts)
    decoder.allocate(4096)
    for rows, sequences, blocks in steps:
        hidden, _ = decoder.forward(decoder.inputs(*padding(rows, sequences, blocks)))
        logits = decoder.logits(hidden[:sequences])
        backend.sample(logits, _sample_batch(sequences))
        backend.digests(hidden), backend.digests(logits)
