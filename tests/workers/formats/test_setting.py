"""The setting `quantization`, and what the plan, receipts and jobs make of formats."""

import json
import typing
from types import SimpleNamespace

import pytest

from lockstep import LLM, EngineArgs, ModelError, SamplingParams
from lockstep.api.batch.state import RefusedError
from lockstep.api.cli.main import main
from lockstep.cluster.arithmetic import NoSuchKernelsError
from lockstep.cluster.model import find_model
from lockstep.cluster.replica.blueprint import Allowance
from lockstep.cluster.settings import Quantization
from lockstep.kernels.quantise import FORMATS
from lockstep.workers.model.families import read_config
from lockstep.workers.model.quantisation import quantised_at_load
from lockstep.workers.model.sharding import Shard
from lockstep.workers.startup.sizing import footprint
from lockstep.workers.worker import WorkerSetup
from tests.batch import jobs
from tests.golden import format_jobs
from tests.threaded import ThreadedRanks
from tests.workers.formats.checkpoints import AT_LOAD
from tests.workers.formats.test_bits import FINGERPRINTS
from tests.workers.formats.test_refusals import AWQ, FP8, GPTQ

ACCEPTED = {
    "int8": set(AT_LOAD),  # a plain checkpoint
    "fp8-block": {"fp8"},
    "fbgemm": {"fbgemm_fp8"},
    "compressed-8": {"compressed-tensors"},
    "awq": {"awq", "auto_awq", "awq_marlin", "moe_wna16"},
    "gptq": {"gptq", "auto_gptq", "gptq_marlin", "moe_wna16"},
    "mxfp4": {"mxfp4", "gpt_oss_mxfp4"},
    "modelopt-nvfp4": {"modelopt", "modelopt_fp4"},
}


@pytest.mark.parametrize("name", ACCEPTED)
def test_a_method_must_be_the_checkpoints_own(format_model, name):
    own = find_model(EngineArgs(format_model(name))).spec
    for value in typing.get_args(Quantization):
        args = EngineArgs(format_model(name), quantization=value)
        if value not in ACCEPTED[name]:
            with pytest.raises(ModelError, match=f"quantization is '{value}', but the checkpoint"):
                find_model(args)
        else:
            assert (find_model(args).spec == own) == (name not in AT_LOAD)


@pytest.mark.parametrize("value", [None, False, "", "None"])
def test_it_may_be_off_as_before(value):
    assert EngineArgs("m", quantization=value).quantization is None


@pytest.mark.parametrize(("name", "value"), [("awq", None), ("int8", "int8")])
def test_arithmetic_1_is_refused(format_model, name, value):
    with pytest.raises(NoSuchKernelsError, match="arithmetic 1 cannot run quantised weights"):
        LLM(format_model(name), quantization=value, arithmetic=1)
    with pytest.raises(ModelError, match="quantised weights need arithmetic 2"):
        ThreadedRanks(format_model(name), quantization=value)


@pytest.mark.parametrize("name", AT_LOAD)
def test_which_matrices_are_quantised(name):
    """Routers are not, and nor are those with heads of 24 or 1,000 inputs."""
    config = {"model_type": "qwen2_moe", "num_hidden_layers": 1, "head_dim": 24}
    spec, _ = read_config(config | {"shared_expert_intermediate_size": 1000})
    modules = ["self_attn.q", "self_attn.k", "self_attn.v", "mlp.experts.down"]
    modules += [
        f"mlp.{own}.{part}" for own in ("experts", "shared_expert") for part in ("gate", "up")
    ]
    expected = {f"model.layers.0.{module}_proj": FORMATS[name] for module in modules}
    if name != "fp8":
        expected |= dict.fromkeys(["model.embed_tokens", "lm_head"], FORMATS["int8"])
    schemes = quantised_at_load(spec, name).schemes
    assert {key: scheme.format for key, scheme in schemes.items()} == expected


def test_stages_and_matrices_that_stay_bf16(family_model):
    """Its down projections have 280 and 300 inputs."""
    options = {"arithmetic": 2, "quantization": "int4"}
    one = ThreadedRanks(family_model("glm4_moe"), **options).digests(format_jobs())
    staged = ThreadedRanks(family_model("glm4_moe"), 2, stages=2, expert_parallel=True, **options)
    assert staged.digests(format_jobs()) == one


def test_receipts_and_jobs_name_the_setting(format_model, tmp_path, monkeypatch):
    folder, out = format_model("int8"), tmp_path / "out"
    rows = jobs.write_rows(tmp_path / "in", jobs.good_rows(40))
    with LLM(folder, device="cpu", cpus_per_rank=1, quantization="int8") as llm:
        assert llm.fingerprint == FINGERPRINTS["int8"]
        [result] = llm.generate("hi", SamplingParams(seed=1, max_tokens=5), use_tqdm=False)
        receipt, weights = result.receipt(), llm.llm_engine.identity.weights
        assert [verdict.status for verdict in llm.verify([receipt])] == ["verified"]
        jobs.interrupt(llm, monkeypatch, rows, out)
    for other in (None, "int4"):
        words = f"quantization \\('int8' there, {other!r} here\\)"
        with LLM(folder, device="cpu", cpus_per_rank=1, arithmetic=2, quantization=other) as llm:
            assert llm.llm_engine.identity.weights == weights
            [verdict] = llm.verify([receipt])
            assert verdict.status == "not_checkable"
            assert verdict.reason.endswith(words.replace("\\", ""))
            with pytest.raises(RefusedError, match=words):
                jobs.run(llm, rows, out)


ONE_LAYER = {"model_type": "llama", "num_hidden_layers": 1, "intermediate_size": 8192}
WEIGHTS = 4 * 4096 * 4096 + 3 * 8192 * 4096
OTHER_BYTES = 2 * (2 * 32000 + 3) * 4096


@pytest.mark.parametrize(
    ("config", "bits"),
    [
        (FP8, 8 + 32 / 128),
        (AWQ, 4 + 24 / 128),
        (GPTQ | {"group_size": 32}, 4 + 16 / 32),
        (GPTQ | {"bits": 8, "group_size": -1}, 8 + 16 / 128),
        ({"quant_algo": "NVFP4", "ignore": ["lm_head"]}, 4 + 8 / 16),
    ],
)
def test_each_formats_size(config, bits):
    spec, _ = read_config(ONE_LAYER | {"quantization_config": config})
    assert Shard(spec).weight_bytes == WEIGHTS * bits / 8 + OTHER_BYTES
    assert (
        sum(Shard(spec, rank, 2).weight_bytes for rank in (0, 1))
        == Shard(spec).weight_bytes + 6 * 4096
    )


def test_a_gpu_holds_act_order_as_bf16():
    spec, _ = read_config(ONE_LAYER | {"quantization_config": GPTQ | {"desc_act": True}})
    sizes = [
        footprint(spec, 1, 2, device=own).weight_bytes - OTHER_BYTES for own in ("cpu", "cuda")
    ]
    assert sizes == [WEIGHTS * (4 + 16 / 128) / 8, 2 * WEIGHTS]


def test_fewer_bits_do_not_shorten_a_steps_allowance():
    spec, _ = read_config(ONE_LAYER)
    setups = [WorkerSetup(None, own, 99) for own in (spec, quantised_at_load(spec, "int4"))]
    chunk = SimpleNamespace(count=50, start=0)
    assert len({Allowance(setup, 1)([chunk]) for setup in setups}) == 1


def test_the_plan_needs_only_the_config(tmp_path, capsys):
    def plan(config, *flags):
        (tmp_path / "config.json").write_text(json.dumps(config))
        assert main(["plan", str(tmp_path), "--device=cpu", *flags]) == 0
        title, *rows, formats, note = capsys.readouterr().out.splitlines()
        assert title.endswith("arithmetic 2") and "counted as bf16" in note
        return next(row for row in rows if row.startswith("1 ")).split()[3:5], formats

    gpt_oss = {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}}
    assert plan(gpt_oss) == (["60.8", "GiB"], "Quantised in the checkpoint: fp4")
    assert plan({"model_type": "llama"}, "-q", "int4") == (
        ["3.6", "GiB"],
        "Quantised at load: int4, int8",
    )
