"""Settings as arguments, flags and YAML."""

import dataclasses
from pathlib import Path

import pytest
import torch

from lockstep import LLM, EngineArgs, FlexibleArgumentParser, SettingError
from lockstep.api.config.config_file import read_config_file

YAML = """\
# vLLM's spelling and ours
model: org/mödel
revision: 1.10
tensor-parallel-size: 2
max_model_len: 8K
enable-prefix-caching: false
trust-remote-code: true
chat_template_date: 2024-07-26
hf_overrides: {rope_theta: 1e6}
port: 8080
"""
PARSED = {
    "model": "org/mödel",
    "revision": "1.10",
    "tensor_parallel_size": 2,
    "max_model_len": 8192,
    "enable_prefix_caching": False,
    "chat_template_date": "2024-07-26",
    "hf_overrides": {"rope_theta": 1e6},
}


def parse(*words):
    return EngineArgs.add_cli_args(FlexibleArgumentParser()).parse_args(map(str, words))


def test_flags():
    args = parse(
        *("--model", "m", "-tp", "4", "--max_num_seqs=7", "--enable-chunked-prefill=False"),
        *("--no-enable_prefix_caching", "--enforce-eager", "true", "--swap-space", "4"),
        *("--trust-remote-code", "--hf-overrides", '{"a_b": 1}', "--revision", "007"),
    )
    assert (
        EngineArgs.from_cli_args(args)
        == EngineArgs(**vars(args))
        == EngineArgs(
            "m",
            tensor_parallel_size=4,
            max_num_seqs=7,
            enable_chunked_prefill=False,
            enable_prefix_caching=False,
            enforce_eager=True,
            hf_overrides={"a_b": 1},
            revision="007",
        )
    )


def test_what_asks_for_nothing_is_accepted():
    plain = EngineArgs("m")
    harness = {"revision": None, "dtype": "auto", "tokenizer": None, "tokenizer_mode": "auto"}
    harness |= {"trust_remote_code": False, "max_model_len": None, "max_num_seqs": None}
    harness |= {"quantization": None, "enable_lora": False, "max_lora_rank": 16, "swap_space": 4}
    assert (
        EngineArgs(model="m", **harness, pipeline_parallel_size=1, kv_cache_dtype="auto") == plain
    )
    assert EngineArgs(**dataclasses.asdict(plain)) == plain
    off = {
        "pipeline_parallel_size": 0,
        "max_cudagraph_capture_size": -1,
        "async_scheduling": "auto",
    }
    assert EngineArgs("m", **off) == plain


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"pipeline_layers": [2, 0]}, "a list with each stage's number of layers"),
        ({"quantization": "bitsandbytes"}, "quantization cannot be 'bitsandbytes'"),
        ({"enable_lora": True}, "enable_lora"),
        ({"kv_cache_dtype": "fp8"}, "kv_cache_dtype"),
        ({"hf_token": "hf_secret"}, "support hf_token; set HF_TOKEN"),
        ({"max_model_length": 5}, "did you mean max_model_len"),
        ({"placement": "spred"}, "did you mean spread"),
        ({"max_num_seqs": 0}, "max_num_seqs cannot be 0"),
        ({"gpu_memory_utilization": 90}, "gpu_memory_utilization cannot be 90"),
        ({"speculative_config": {"method": "eagle"}}, "speculative_config"),
        ({"max_model_len": 5000}, "the model's context is 1024"),
        ({"tensor_parallel_size": 6}, "allows 1 to 5"),
        ({"chat_template_date": "2024-13-01"}, "chat_template_date"),
        ({"kv_cache_memory_bytes": 10}, "less than one block"),
        ({"kv_cache_memory_bytes": 1 << 50}, "does not fit"),
    ],
)
def test_what_cannot_be_had_is_refused_before_any_process_starts(
    tiny, arguments, message, monkeypatch
):
    monkeypatch.setattr("subprocess.Popen.__init__", lambda *a, **k: pytest.fail("it started one"))
    with pytest.raises(ValueError, match=message):
        LLM(tiny, device="cpu", **arguments)


def test_overrides_and_another_dtype(tiny, llm, caplog):
    other = LLM(tiny, dtype=torch.float16, hf_overrides={"max_position_embeddings": 4000})
    assert caplog.messages == ["dtype is float16, but Lockstep's arithmetic is always bf16"]
    assert other.llm_engine.model_config.max_model_len == 4000
    assert other.model_config.hf_config.hidden_size == 48
    assert other.fingerprint == llm.fingerprint
    assert LLM(tiny, hf_overrides={"rms_norm_eps": 0.1}).fingerprint != llm.fingerprint


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_as_editors_save_it(tmp_path, encoding, newline):
    (path := tmp_path / "a.yaml").write_text(YAML.rstrip(), encoding, newline=newline)
    assert EngineArgs.from_config(path) == EngineArgs(**PARSED)


def test_flags_and_arguments_override_the_file(tmp_path, tiny):
    (path := tmp_path / "a.yaml").write_text(YAML)
    expected = EngineArgs(**PARSED | {"tensor_parallel_size": 1})
    assert EngineArgs.from_cli_args(parse("-tp", 1, "--config", path)) == expected
    assert EngineArgs.from_config(path, tensor_parallel_size=1) == expected
    path.write_text(f"model: {tiny}\nmax_model_len: 99\n")
    assert LLM.from_config(path).model_config.max_model_len == 99


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            b"model: m\ntensor_paralel_size: 2",
            "line 2: .*'tensor_paralel_size'; did you mean tensor_parallel_size",
        ),
        (b"device: cude", "line 1: device cannot be 'cude'.*did you mean cuda"),
        (b"seed: 1\nseed: 2", "line 2: seed is set twice"),
        (b"nnodes: 2\ntensor-parallel-size: 4", "line 1: .*set ray_address"),
        (b"max_num_seqs: 1,5", "line 1: max_num_seqs cannot be '1,5'"),
        (b"model: [", "line 1 is not valid YAML"),
        (b"model: !!python/object:os.x {}", "line 1 is not valid YAML"),
        (b"model: m\xf6del", "save it as UTF-8"),
        (b"", "must hold lines"),
    ],
)
def test_a_wrong_file_is_one_message(tmp_path, content, message):
    (path := tmp_path / "a.yaml").write_bytes(content)
    with pytest.raises(SettingError, match=message) as raised:
        read_config_file(path)
    assert str(raised.value).startswith(str(path))


def test_the_docs_table_is_current():
    from tests.api.settings_page import page

    assert (Path(__file__).parents[2] / "docs/settings.md").read_text() == page(), (
        "run: python -m tests.api.settings_page > docs/settings.md"
    )
