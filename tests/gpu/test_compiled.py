"""What Triton's compiler makes of the backend's own launches, for four architectures."""

import math
import os
import re

import numpy as np
import pytest
from msgspec.structs import replace

from lockstep.kernels.checks.extras import FORMATS
from lockstep.kernels.experts import Router
from lockstep.workers.loading.synthetic import GPT_OSS_120B, LLAMA_8B, MIXTRAL_8X7B, QWEN3_30B
from lockstep.workers.model.spec import Mixture
from tests.gpu.apart import compiled

_8B = replace(LLAMA_8B, layers=LLAMA_8B.layers[:1])
_70B = replace(_8B, hidden_size=8192, intermediate_size=28672, heads=64)
_GEMMA_7B = replace(
    _8B,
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
# Rows, sequences and blocks a sequence: every tile, and matmuls both split and whole.
STEPS = [
    (1, 1, 2048),
    (3, 3, 1),
    (16, 16, 33),
    (17, 2, 64),
    (128, 128, 128),
    (300, 1, 5),
    (2048, 7, 64),
]
SHARDS = [(_8B, 1), (_70B, 8), (_GEMMA_7B, 4)]
MMA = {
    80: r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.bf16\.bf16\.f32",
    89: r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.bf16\.bf16\.f32",
    90: r"wgmma\.mma_async\.sync\.aligned\.m64n\d+k16\.f32\.bf16\.bf16",
    100: r"tcgen05\.mma\.cta_group::1\.kind::f16",
}
MATMULS, ATTENTION = ("_columns", "_slices"), "_attend"
GROUPED = "expert_columns", "expert_slices"
MIXTURES = QWEN3_30B, MIXTRAL_8X7B, GPT_OSS_120B
# Each of these models' experts take every tile.
EXPERT_STEPS = [(1, 1, 2048), (64, 64, 33), (300, 1, 5), (4096, 7, 64)]


def ragged(backend):
    """What the shapes above never give: groups that are not whole, as in Qwen2.5-7B."""
    import torch

    def zeros(*shape):
        return np.broadcast_to(np.uint16(0), shape)

    matrix = backend.matrix([zeros(42752 + 3, 2880)])
    projection = backend.projection(zeros(3584, 2368), [0, 1152, 2368])
    for rows in (3, 2048):
        x = torch.empty((rows, 2880), dtype=torch.bfloat16, device="meta")
        stream = backend.embed(matrix, backend.upload(np.zeros(rows, np.int32)), 1.0)
        backend.matmul(x, matrix)
        backend.exact_matmul(x[:, :2368].contiguous(), projection, stream)


def fresh_cache(folder):
    """ptxas warns only when it runs."""
    os.environ.update(TRITON_CACHE_DIR=str(folder), TRITON_DISABLE_LINE_INFO="1")


def check(binary, architecture):
    from tests.gpu.machine_code import CHIPS

    assert not binary.departures(), (binary, binary.departures())
    assert binary.shared <= CHIPS[architecture].shared_memory, (binary, binary.shared)
    assert binary.tensor_columns <= 512, (binary, binary.tensor_columns)
    assert not binary.warnings, (binary, binary.warnings)
    depths, on_cores = {depth for depth, _ in binary.dots()}, binary.constants.get("TENSOR_CORES")
    mmas = re.findall(r"\b(?:mma\.sync|wgmma\.mma_async|tcgen05\.mma)\S*", binary.code["ptx"])
    assert bool(mmas) == bool(on_cores), binary
    # A head of 512 takes 16 queries at a time, too few for the newer instructions.
    mma = MMA[80 if binary.constants.get("QUERIES") == 16 else architecture]
    assert all(re.fullmatch(mma, one) for one in mmas), (binary, set(mmas))
    if binary.kernel in MATMULS + GROUPED:
        blocks = re.search(r"blocks (\d+) masked 0", binary.constants["FORM"] or "")
        assert depths == {128 // int(blocks[1]) if blocks else 128}, (binary, depths)
        # Integer totals keep one pair of registers in memory on sm89, and an expert's in float32.
        tight = architecture == 89 or (binary.kernel == "expert_slices" and not on_cores)
        assert binary.stack <= (8 if tight else 0), (binary, binary.stack)
        assert not on_cores or binary.copies_in_flight() >= 2, binary
    elif binary.kernel == ATTENTION:
        assert depths == {min(binary.constants["PADDED"], 256), 64}, (binary, depths)
        assert len(binary.float_sums()) >= 12, binary
    elif binary.kernel == "_add_norm":
        trees = sum(name not in binary.constants for name in ("weight", "post_norm", "outer_norm"))
        assert 2 ** len(binary.float_sums()) == binary.constants["PADDED"] ** trees, binary


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90, 100])
@compiled
def test_kernels_compile_to_the_definition_and_fit_the_chip(architecture, tmp_path):
    from tests.gpu.machine_code import binaries, serve

    def work(backend):
        for spec, ranks in SHARDS:
            serve(backend, spec, ranks, STEPS)
        for spec in MIXTURES:  # Their own vocabularies would only add samplers, which are slow.
            serve(backend, replace(spec, vocab_size=_8B.vocab_size), 1, EXPERT_STEPS)
        if architecture == 90:
            serve(backend, _FEATURES, 1, STEPS[:1])
        ragged(backend)

    fresh_cache(tmp_path)
    found = binaries(architecture, work)
    kernels = "embed add_norm columns add_spans to_grids slices rotate_and_cache attend merge"
    kernels += " edit weigh shortlist finish digests route sort expert_grids"
    assert {binary.kernel.lstrip("_") for binary in found} == {*kernels.split(), *GROUPED}
    for binary in found:
        check(binary, architecture)
        if binary.kernel == ATTENTION and (architecture, binary.constants["SIZE"]) == (90, 128):
            loop, masking = binary.inner_loop()
            assert "cap" not in binary.constants or len(loop) - len(masking) <= 850, binary
    for kernel in MATMULS + GROUPED:
        own = [binary.constants for binary in found if binary.kernel == kernel]
        assert len({(constants["OUTPUTS"], constants["ROWS"]) for constants in own}) == 3
        assert kernel in GROUPED or {constants["SPLIT"] for constants in own} == {True, False}


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "tensor_cores"), [(89, True), (89, False), (90, False)])
@compiled
def test_dots_fit_the_least_shared_memory_and_compile_without_tensor_cores(
    architecture, tensor_cores, tmp_path
):
    from tests.gpu.machine_code import binaries, serve

    def work(backend):
        backend.tensor_cores = tensor_cores
        serve(backend, _GEMMA_7B, 1, STEPS[-1:])
        if tensor_cores:
            serve(backend, _8B, 1, STEPS[-1:])

    def mixture(backend):
        backend.tensor_cores = tensor_cores
        serve(backend, MIXTRAL_8X7B, 1, STEPS[-1:])

    fresh_cache(tmp_path)
    found = binaries(architecture, work, (*MATMULS, ATTENTION))
    found += binaries(architecture, mixture, GROUPED)
    assert {binary.constants["TENSOR_CORES"] for binary in found} == {tensor_cores}
    for binary in found:
        check(binary, architecture)


# An architecture, a format, and the rows of the steps. These have little room to spare.
CODED = [(89, 3, [2048]), (90, 0, [2048]), (100, 4, [2048])]
if os.environ.get("LOCKSTEP_TEST_FORMATS") == "all":
    CODED = [(arch, nth, [1, 17, 129, 2048]) for arch in MMA for nth in range(len(FORMATS))]


@pytest.mark.slow
@pytest.mark.parametrize(("architecture", "nth", "steps"), CODED)
@compiled
def test_quantised_kernels_compile_to_the_definition_and_fit_the_chip(
    architecture, nth, steps, tmp_path
):
    from lockstep.cluster.doctor.full.steps.formats import Layer
    from tests.gpu.machine_code import binaries

    def work(backend):
        for spec, ranks in SHARDS[:2]:
            layer = Layer(backend, FORMATS[nth], spec, ranks)
            for rows in steps:
                layer.run(rows)

    fresh_cache(tmp_path)
    found = binaries(architecture, work, (*MATMULS, *GROUPED, "_embed", "_round_fp8"))
    assert {binary.kernel for binary in found} > {*MATMULS, *GROUPED}
    spills = [(binary, binary.stack) for binary in found if binary.stack]
    assert not spills, spills
    for binary in found:
        check(binary, architecture)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [80, 90, 100])
@compiled
def test_the_kernels_of_qwen_3_5_and_gemma_4_compile_and_fit_the_chip(architecture, tmp_path):
    from lockstep.cluster.doctor.full.steps import hybrids
    from lockstep.workers.model.families import read_config
    from tests.gpu.machine_code import binaries, serve

    def work(backend):
        for config, ranks in hybrids.SHARDS.values():
            serve(backend, read_config(config)[0], ranks, [STEPS[0], STEPS[-1]])

    fresh_cache(tmp_path)
    own = {"_convolve", "_recur", "_gate_results", "_gated", "_add_norm", "_rotate_and_cache"}
    found = binaries(architecture, work, {*own, ATTENTION, "_route"})
    assert {binary.kernel for binary in found} > own
    assert {b.constants["SIZE"] for b in found if b.kernel == ATTENTION} == {256, 512}
    for binary in found:
        check(binary, architecture)
        assert binary.kernel == ATTENTION or binary.stack <= 8, (binary, binary.stack)


@compiled
def test_the_other_router_and_wide_norms_compile_to_the_definition(tmp_path):
    from tests.gpu.machine_code import binaries, serve

    router = Router(160, 8, "sigmoid", shared="plain")
    spec = replace(QWEN3_30B, mixture=Mixture(router, 128, 128), qk_norm=False, wide_qk_norm=True)
    fresh_cache(tmp_path)
    found = binaries(90, lambda b: serve(b, spec, 1, STEPS[:1]), ("_route", "_norm_across_heads"))
    assert len(found) == 2
    for binary in found:
        check(binary, 90)


@pytest.mark.parametrize("architecture", [80, 90, 100])
@compiled
def test_the_check_finds_what_tritons_defaults_do(architecture):
    import torch

    from tests.gpu import flawed
    from tests.gpu.machine_code import binaries

    def departures(kernel, dtype, **options):
        x = torch.empty(1 << 16, dtype=dtype, device="meta")
        [binary] = binaries(architecture, lambda _: kernel[(1,)](x, x.float(), 512, **options))
        return binary.departures()

    strict = {"enable_fp_fusion": False, "enable_reflect_ftz": False}
    assert departures(flawed.folded, torch.bfloat16, **strict) == {"a dot that continues a sum"}
    careless = {"an approximation", "a sum whose order is the layout's", "a float atomic"}
    assert departures(flawed.careless, torch.float32, **strict) == careless
    assert departures(flawed.careless, torch.float32) == careless | {"a flush", "a contraction"}


@pytest.mark.parametrize("architecture", MMA)
@compiled
def test_the_narrow_wire_has_one_pair_of_binaries_for_every_step(architecture, tmp_path):
    """So the check at start, which has few rows, runs those that serve."""
    import torch

    from lockstep.kernels.gpu.narrow import narrow, widen
    from lockstep.kernels.narrow import Packing
    from tests.gpu.machine_code import binaries

    def work(_):
        counts = torch.empty((3, 7), dtype=torch.int32, device="meta")
        for nth, (rows, pieces) in enumerate([(50, 7), (513, 1), (8192, 7)]):
            packing = Packing(rows, 8192 + 16, nth, 7, pieces)
            sums = torch.empty((rows, packing.width), dtype=torch.int64, device="meta")
            piece = narrow(sums, packing, counts[nth])[: packing.shape[1]]
            widen(piece, packing, sums[: packing.share])

    fresh_cache(tmp_path)
    packs, adds = binaries(architecture, work)
    for binary in (packs, adds):
        check(binary, architecture)
        assert binary.stack == 0, binary
    assert re.search(r"ld\.global\.v[24]\.b64", packs.code["ptx"]), "its loads are not vectors"


@compiled
def test_every_matmul_of_a_narrow_shard_has_100_programs():
    from tests.gpu.machine_code import launches, serve

    # A tile and a count of programs change only at these sizes, and the latter grows between.
    sizes = [1, 16, 17, *(n + more for n in range(64, 1025, 64) for more in (0, 1)), 8192]
    grids, steps = [], [(rows, min(rows, 512), 2) for rows in sizes]
    launches(90, lambda backend: serve(backend, _70B, 8, steps), grids)
    programs = [math.prod(grid) for kernel, grid in grids if kernel in MATMULS]
    assert len(programs) == 5 * len(steps) and min(programs) >= 100, programs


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
        if case.name in (*CHECKED, "the sampler"):
            checked |= binaries_of(case, Context("dry", None, None))
    assert len(served) >= 20
    missed = [str(served[key]) for key in served.keys() - checked.keys()]
    assert not missed, missed


@pytest.mark.slow
@compiled
def test_the_full_check_launches_every_binary_of_the_large_models_experts():
    from lockstep.cluster.doctor.full.case import Context
    from lockstep.cluster.doctor.full.compiling import binaries_of
    from lockstep.cluster.doctor.full.steps import STEPS as FULL_CHECK
    from lockstep.cluster.doctor.full.steps.experts import SHARDS as CHECKED
    from tests.gpu.machine_code import launches, serve

    grids, steps = [], [(rows, 1, 2) for rows in (1, 3, 16, 17, 129, 257, 513, 2048, 8192)]
    served = launches(90, lambda backend: [serve(backend, s, 1, steps) for s in MIXTURES], grids)
    wanted = {key for key, binary in served.items() if ".experts." in binary.module}
    assert len(wanted) >= 15
    for case in FULL_CHECK["binaries"]:
        if case.name in CHECKED:
            wanted -= binaries_of(case, Context("dry", None, None)).keys()
    assert not wanted, [str(served[key]) for key in wanted]
    # Even one row gives each of an H100's multiprocessors a program.
    assert min(math.prod(grid) for kernel, grid in grids if kernel in GROUPED) >= 132
