"""What Triton's compiler makes of the backend's own launches, for four architectures."""

import os
import re
from collections import defaultdict

import numpy as np
import pytest
from msgspec.structs import replace

from lockstep.workers.loading.synthetic import LLAMA_8B
from tests.gpu.apart import compiled

_8B = replace(LLAMA_8B, layers=LLAMA_8B.layers[:1])
_70B = replace(_8B, hidden_size=8192, intermediate_size=28672, heads=64)
_GEMMA_7B = replace(
    _8B,
    vocab_size=256000,
    hidden_size=3072,
    intermediate_size=24576,
    heads=16,
    kv_heads=16,
    head_dim=256,
    activation="gelu_tanh",
)
_FEATURES = replace(
    _8B, qkv_bias=True, mlp_bias=True, qk_norm=True, post_norms=True, score_cap=50.0, logit_cap=30.0
)
# Rows, sequences and blocks a sequence: every tile, and attention both split and whole.
STEPS = [
    (1, 1, 2048),
    (3, 3, 1),
    (16, 16, 33),
    (17, 2, 64),
    (128, 128, 128),
    (300, 1, 5),
    (2048, 7, 64),
]
SHARDS = [(_8B, 1), (_8B, 2), (_8B, 8), (_70B, 4), (_70B, 8), (_GEMMA_7B, 1), (_GEMMA_7B, 4)]
MMA = {
    80: r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.bf16\.bf16\.f32",
    89: r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.bf16\.bf16\.f32",
    90: r"wgmma\.mma_async\.sync\.aligned\.m64n\d+k16\.f32\.bf16\.bf16",
    100: r"tcgen05\.mma\.cta_group::1\.kind::f16",
}
MATMULS, ATTENTION = ("_columns", "_slices"), "_attend"


def misaligned(backend):
    """What the shapes above never give: odd pointers, widths and borders."""
    import torch

    def rows(count, width, kind=torch.bfloat16):
        return torch.empty(count * width + 2, dtype=kind, device="meta")[2:].view(count, width)

    matrix = backend.matrix([np.broadcast_to(np.uint16(0), (42752 + 3, 4096))])
    stream = backend.embed(matrix, backend.upload(np.zeros(3, np.int32)), 1.0)
    backend.matmul(rows(3, 4096), matrix)
    backend.exact_matmul(rows(3, 4096), matrix, backend.upload(np.int32([0, 80, 4096])), stream)
    stream.residual = rows(3, 4096, torch.float32)
    backend.add_norm(stream, rows(1, 4096, torch.float32), 1e-5)


def float_sums(ir):
    """The length of the axis of each reduction that adds floats, in order."""
    pattern = r'"tt\.reduce"\(.*?<\{axis = (\d+).*?\n(.*?)\}\) : \(tensor<([\dx]+)x'
    found = re.findall(pattern, ir, re.DOTALL)
    return [int(shape.split("x")[int(axis)]) for axis, body, shape in found if "addf" in body]


def dot_depths(ir):
    """K of each matrix product's left operand."""
    dots = r"(?:tt\.dot|ttng\.warp_group_dot|ttng\.tc_gen5_mma) %[^\n]*? : [\w!.]+<\d+x(\d+)x"
    depths = [int(depth) for depth in re.findall(dots, ir)]
    # To load ahead, sm80 cuts a product into its four MMAs. In rising order, they are the same.
    cuts = [int(a) + int(b) for a, b in re.findall(r"memdesc_subslice %\S+\[(\d+), (\d+)\]", ir)]
    in_order = cuts == [0, 0, 16, 16, 32, 32, 48, 48, 0, 0]
    return [64] if depths == [16] * 4 and in_order else depths


def arithmetic(binary):
    """All that could order a sum: the products' depths, their operands' order and the trees."""
    widths = set(re.findall(r"kWidth = (\d+)", binary.ir))
    return frozenset(dot_depths(binary.ir)), frozenset(widths), tuple(float_sums(binary.ir))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", MMA)
@compiled
def test_kernels_compile_to_one_arithmetic_that_fits_the_chip(architecture, tmp_path):
    from tests.gpu.machine_code import CHIPS, binaries, serve

    os.environ.update(TRITON_CACHE_DIR=str(tmp_path), TRITON_DISABLE_LINE_INFO="1")

    def work(backend):
        for spec, ranks in SHARDS:
            serve(backend, spec, ranks, STEPS)
        if architecture == 90:
            serve(backend, _FEATURES, 1, STEPS[:1])
        misaligned(backend)

    found, orders = binaries(architecture, work), defaultdict(set)
    kernels = "embed add_norm columns open_sums slices rotate_and_cache attend merge sample digests"
    assert {binary.kernel[1:] for binary in found} == set(kernels.split())
    for binary in found:
        assert binary.shared <= CHIPS[architecture].shared_memory, (binary, binary.shared)
        assert not binary.warnings, (binary, binary.warnings)
        inexact = re.findall(
            r"div\.full\S*|\S*\.approx\S*|(?:atom|red)\.\S*\.f(?:16|32|64)", binary.ptx
        )
        assert not inexact, (binary, inexact)
        assert not binary.fusion, binary
        assert set(float_sums(binary.ir)) <= {2}, (binary, float_sums(binary.ir))

        instructions = set(
            re.findall(r"\b(?:mma\.sync|wgmma\.mma_async|tcgen05\.mma)\S*", binary.ptx)
        )
        assert bool(instructions) == (binary.kernel in (*MATMULS, ATTENTION)), binary
        assert all(re.fullmatch(MMA[architecture], one) for one in instructions), (
            binary,
            instructions,
        )
        if binary.kernel in MATMULS:
            assert binary.stack == 0, (binary, binary.stack)
            assert set(dot_depths(binary.ir)) == {64}, (binary, dot_depths(binary.ir))
            orders["matmul"].add(arithmetic(binary))
        elif binary.kernel == ATTENTION:
            assert len(float_sums(binary.ir)) >= 6 and dot_depths(binary.ir), binary
            orders["attention", binary.constants["SIZE"]].add(arithmetic(binary))
        elif binary.kernel == "_add_norm":
            trees = 1 if "post_norm" in binary.constants else 2
            assert 2 ** len(float_sums(binary.ir)) == binary.constants["PADDED"] ** trees, binary
        elif binary.kernel == "_sample":
            assert "div.rn.f32" in binary.ptx and ".ftz" not in binary.ptx, binary
    assert all(len(kinds) == 1 for kinds in orders.values()), orders

    tiles = {(b.constants["OUTPUTS"], b.constants["ROWS"]) for b in found if b.kernel in MATMULS}
    assert len(tiles) == 4, tiles
    assert {"parts" in b.constants for b in found if b.kernel == ATTENTION} == {True, False}


@pytest.mark.slow
@pytest.mark.parametrize("architecture", MMA)
@compiled
def test_the_full_check_launches_every_binary_that_serves_the_large_models(architecture):
    from lockstep.cluster.doctor.full.case import Context
    from lockstep.cluster.doctor.full.compiling import binaries_of
    from lockstep.cluster.doctor.full.steps import STEPS as FULL_CHECK
    from lockstep.cluster.doctor.full.steps.binaries import SHARDS as CHECKED
    from tests.gpu.machine_code import launches, serve

    sizes = [1, 3, 16, 17, 32, 64, 65, 128, 129, 256, 257, 512, 513, 2048, 8192]
    steps = {
        (rows, min(rows, sequences), blocks)
        for rows in sizes
        for sequences, blocks in ((1, 1), (7, 33), (256, 2048))
    }
    served = launches(
        architecture, lambda backend: [serve(backend, *s, steps) for s in CHECKED.values()]
    )
    checked = {}
    for case in FULL_CHECK["binaries"]:
        checked |= binaries_of(case, Context("dry", None, None))
    assert len(served) >= 20
    missed = [str(served[key]) for key in served.keys() - checked.keys()]
    assert not missed, missed


@compiled
def test_the_compiler_keeps_the_grid_checks_groups_apart():
    """Were they folded into one chain, a GPU would fail the check with no fault of its own."""
    from lockstep.kernels.checks.grids import _by_groups
    from lockstep.kernels.gpu.matmul import MEDIUM
    from tests.gpu.machine_code import binaries

    x = np.zeros((64, 384))
    [binary] = binaries(90, lambda backend: _by_groups(backend, MEDIUM, x, x, 128, False))
    assert binary.ptx.count("fma.rn.f32") + binary.ptx.count("add.rn.f32") >= 64 * 64 // 128
    [start] = re.findall(r"ttng\.warp_group_dot %\S+, %\S+, (%\w+)", binary.ir)
    assert re.search(rf"{start} = arith\.constant dense<0\.0", binary.ir), start
