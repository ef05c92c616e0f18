"""How sharp the checks of kernels are. They take any backend, so the reference stands in here."""

from itertools import pairwise

import numpy as np
import pytest
from msgspec.structs import replace

from lockstep.kernels.checks import worst_cases
from lockstep.kernels.checks.audit import Audited
from lockstep.kernels.checks.extras import EXTRAS, FORMATS, check_extras, name_of
from lockstep.kernels.checks.findings import Finding
from lockstep.kernels.checks.start import CPU_STEPS, check_kernels
from lockstep.kernels.cpu.backend import CpuBackend, instruction_sets
from lockstep.kernels.experts import Router
from lockstep.kernels.gpu.simulated.tensor_core import ADDERS, Adder
from lockstep.kernels.reference import numbers
from lockstep.kernels.reference.backend import ReferenceBackend
from lockstep.workers import worker
from lockstep.workers.collectives import Alone
from lockstep.workers.loading.source import ModelSource
from lockstep.workers.loading.synthetic import SMALL, MadeUpWeights
from lockstep.workers.model.decoder import Decoder
from lockstep.workers.model.sharding import Shard
from lockstep.workers.model.spec import Mixture, ModelError, UnfitError
from lockstep.workers.model.weights import load_weights
from lockstep.workers.pipeline import Links
from lockstep.workers.startup import cpu_start
from lockstep.workers.startup.probe import Probe, model_result

MATMULS = {f"worst cases: {name}" for name in ("matmul", "gated matmul", "exact matmul")}
ATTENTION = {f"worst cases: attention's {name}" for name in ("scores", "sums")}
SPEC = replace(
    SMALL, vocab_size=2100, hidden_size=64, intermediate_size=128, heads=2, kv_heads=1, head_dim=16
)


def failing(findings):
    return {finding.name for finding in findings if not finding.passed}


def spoilt(method, when=lambda *_: True):
    """The last row of this kernel's results has a wrong last bit in one place."""

    def kernel(self, *arguments, **named):
        out = getattr(ReferenceBackend, method)(self, *arguments, **named)
        values = getattr(out, "residual", getattr(out, "weights", out))
        values.view(f"u{values.itemsize}")[-1, 0] ^= bool(when(*arguments))
        return out

    return type("Spoilt", (ReferenceBackend,), {method: kernel})()


def test_the_pinned_answers_are_the_references():
    findings = check_kernels(ReferenceBackend(), (*CPU_STEPS, 129), EXTRAS)
    assert not failing(findings), findings
    assert MATMULS | ATTENTION | {"a layer's trace"} < {finding.name for finding in findings}


@pytest.mark.parametrize("size", [64, 80, 128, 256])
def test_the_worst_cases_lie_on_their_grids_at_the_edge_of_the_bound(size):
    groups = worst_cases.worst_groups("any", 2, size)
    np.testing.assert_array_equal(numbers.grid(groups), groups)
    squares = (groups * groups).sum(-1) / 2**24
    assert squares.min() > 0.97 and squares.max() < 1


@pytest.mark.parametrize(
    ("adder", "exact"),
    [*((adder, True) for adder in ADDERS.values()), (Adder(8, 22), False), (Adder(16, 22), False)],
)
def test_every_dot_shows_an_adder_that_is_one_bit_short(monkeypatch, adder, exact):
    monkeypatch.setattr(
        numbers, "exact", lambda x, w: adder.dot(x, w.T, np.zeros((len(x), len(w))))
    )
    failed = failing(worst_cases.check_worst_cases(ReferenceBackend(), ()))
    assert failed == (set() if exact else MATMULS | ATTENTION)


@pytest.mark.parametrize("adder", ADDERS.values())
def test_every_matmul_shows_groups_that_are_chained(monkeypatch, adder):
    def chained(x, w, borders):
        total = np.zeros((len(x), len(w)), np.float32)
        for begin, end in pairwise(borders):
            total = adder.dot(x[:, begin:end], w[:, begin:end].T, total)
        return total

    monkeypatch.setattr(numbers, "dot", chained)
    assert failing(worst_cases.check_worst_cases(ReferenceBackend(), ())) == MATMULS


@pytest.mark.parametrize("method", ["matmul", "gated_matmul", "exact_matmul", "attention"])
def test_a_last_bit_at_one_size_of_step_is_found(method):
    findings = worst_cases.check_worst_cases(spoilt(method, lambda x, *_: len(x) == 33), (1, 33))
    assert [found.detail for found in findings if not found.passed] == ["other bits at 33 rows"]


@pytest.mark.parametrize("outputs", [512, 384], ids=["gate and up", "down"])
@pytest.mark.parametrize("adder", [*ADDERS.values(), Adder(8, 22), Adder(16, 22)])
@pytest.mark.parametrize("chained", [False, True])
def test_both_matmuls_of_an_expert_show_a_short_adder_and_chained_groups(
    monkeypatch, outputs, adder, chained
):
    def dot(x, w, borders, sound=numbers.dot):
        if len(w) != outputs:
            return sound(x, w, borders)
        total = zeros = np.zeros((len(x), len(w)), np.float32)
        for begin, end in pairwise(borders):
            own = x[:, begin:end], w[:, begin:end].T
            total = adder.dot(*own, total) if chained else total + adder.dot(*own, zeros)
        return total

    monkeypatch.setattr(numbers, "dot", dot)
    exact = adder in ADDERS.values() and not chained
    failed = failing(check_extras(ReferenceBackend(), (), ["experts"]))
    assert failed == (set() if exact else {"worst cases: experts"})


@pytest.mark.parametrize(
    ("extra", "method", "rows", "names"),
    [
        ("experts", "route", 7, {"routing", "experts", "worst cases: experts"}),
        ("experts", "expert_sums", 33, {"experts", "worst cases: experts"}),
        ("sinks", "attention", 33, {"attention's sinks"}),
        ("wide norms", "norm_across_heads", 7, {"norms across heads"}),
    ],
)
def test_an_extra_kernel_is_checked_only_for_a_model_that_uses_it(extra, method, rows, names):
    backend = spoilt(method, lambda x, *_: len(x) == rows)
    assert failing(check_extras(backend, (1, 33), [extra])) == names
    others = set(EXTRAS) - {extra, "joinings"}  # That case has a router too.
    assert not failing(check_extras(backend, (1, 33), list(others)))


@pytest.mark.parametrize(
    "method", ["embed", "matmul", "gated_matmul", "exact_matmul", "expert_sums"]
)
def test_a_last_bit_of_any_kernel_that_reads_a_format_is_found(method):
    name = f"{'experts' if method == 'expert_sums' else 'matrices'} in {name_of(FORMATS[0])}"
    assert name in failing(check_extras(spoilt(method), (), ["experts", FORMATS[0]]))


@pytest.mark.parametrize("arithmetic", [1, 2])
def test_a_cpu_that_fails_is_told_the_builds_that_are_left(monkeypatch, arithmetic):
    monkeypatch.setattr(
        cpu_start, "check_kernels", lambda *_, **__: [Finding("planted", False, "")]
    )
    names = instruction_sets(arithmetic)
    for nth, name in enumerate(names):
        remedy = f"LOCKSTEP_ISA to {' or '.join(names[nth + 1 :])},"
        with pytest.raises(UnfitError, match="out of service" if name == names[-1] else remedy):
            cpu_start.checked(CpuBackend(isa=name, arithmetic=arithmetic))


def loaded(backend, weights=None, spec=SPEC):
    shard = Shard(spec)
    own = load_weights(weights or MadeUpWeights(spec), shard, backend)
    return Decoder(shard, own, backend, Alone(), 64)


@pytest.mark.parametrize("brief", [False, True])
@pytest.mark.parametrize(
    ("method", "name"),
    [
        *((name.replace(" ", "_"), name) for name in ("matmul", "gated matmul", "exact matmul")),
        *(("embed", "embedding"), ("add_norm", "norm"), ("rotate_and_cache", "rotary")),
        ("attention", "attention"),
    ],
)
def test_the_audit_names_the_kernel_with_a_wrong_last_bit(method, name, brief):
    decoder = loaded(audited := Audited(spoilt(method), brief))
    for _ in range(2):  # A rank that falls back asks again.
        model_result(decoder, 64, Links())
        findings = audited.findings()
        assert len(findings) == 8 and failing(findings) == {name}


@pytest.mark.parametrize("brief", [False, True])
@pytest.mark.parametrize(
    ("method", "name"),
    [
        *(("route", "routing"), ("expert_sums", "experts"), ("attention", "attention")),
        ("norm_across_heads", "norms across heads"),
    ],
)
def test_the_audit_follows_experts_sinks_and_wide_norms(method, name, brief):
    spec = replace(
        SPEC,
        layers=tuple(replace(layer, feed_forward="experts") for layer in SPEC.layers),
        mixture=Mixture(Router(5, 2, "sigmoid", shared="gated"), 140, 20),
        qk_norm=False,
        wide_qk_norm=True,
        sinks=True,
        mlp_bias=True,
    )
    model_result(loaded(audited := Audited(spoilt(method), brief), spec=spec), 64, Links())
    assert failing(audited.findings()) == {name}


def test_the_models_result_tells_a_changed_weight_and_not_what_follows_an_overflow():
    weights, backend = MadeUpWeights(SPEC), ReferenceBackend()
    usual = model_result(loaded(backend), 64, Links())
    assert model_result(loaded(backend), 9, Links()) == usual
    name = "model.layers.1.mlp.down_proj.weight"
    weights.tensors[name] = weights.tensors[name].copy()
    weights.tensors[name][3, 5] ^= 0x8000
    assert model_result(loaded(backend, weights), 64, Links()) != usual
    weights.tensors[name][3, 5] = 0x7F80
    flagged = {model_result(loaded(b, weights), 64, Links()) for b in (backend, spoilt("add_norm"))}
    assert len(flagged) == 1 and usual not in flagged


def test_the_probe_finds_bits_that_depend_on_the_step():
    decoder = loaded(spoilt("exact_matmul", lambda x, *_: len(x) == 1))
    probe = Probe(decoder, 30)
    decoder.allocate(probe.pages)

    def forward(tokens, layout, _):
        return decoder.forward(decoder.inputs(tokens, layout))

    findings = probe.compare(probe.trace(forward), forward, None)
    assert failing(findings) == {"model: prefill against decode"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"device": "cuda"}, "arithmetic 1 runs on CPUs only"),
        ({"arithmetic": 3}, "no arithmetic 3"),
        ({"arithmetic": 2, "spec": replace(SPEC, head_dim=258)}, "at most 256 elements.* 258"),
    ],
)
def test_a_rank_refuses_what_its_arithmetic_cannot_run(changes, message):
    setup = replace(worker.WorkerSetup(ModelSource("unread"), SPEC, 8), **changes)
    with pytest.raises(ModelError, match=message):
        worker.Worker(setup, Alone(), worker.Seat(gpu=0 if setup.device == "cuda" else None))
