"""The setting `arithmetic`: its values, its default, what it refuses and what it logs."""

import dataclasses
import shutil

import pytest

from lockstep import LLM, EngineArgs, SettingError
from lockstep.api.cli.main import main
from lockstep.cluster.arithmetic import choose_arithmetic
from lockstep.cluster.model import find_model
from lockstep.kernels.cpu import backend as cpu
from tests import models


@pytest.fixture
def config_only(tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    return tmp_path


@pytest.fixture
def gpus(monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)


@pytest.fixture
def nothing_starts(monkeypatch):
    for start in ("subprocess.Popen.__init__", "lockstep.workers.worker.Worker.__init__"):
        monkeypatch.setattr(start, lambda *_, **__: pytest.fail("it started something"))


def plan(capsys, *words):
    """The arithmetic, and one rank's bytes of cache for a token."""
    assert main(["plan", *map(str, words)]) == 0
    title, _, first, *_ = capsys.readouterr().out.splitlines()
    return int(title.rpartition("arithmetic ")[2]), int(first.split()[5])


def test_it_is_an_argument_a_flag_and_a_key(config_only, capsys):
    assert (EngineArgs("m").arithmetic, EngineArgs("m", arithmetic="2").arithmetic) == (None, 2)
    (path := config_only / "a.yaml").write_text("arithmetic: 2\ndevice: cpu\n")
    assert plan(capsys, config_only, "--config", path) == (2, 272)
    assert plan(capsys, config_only, "--config", path, "--arithmetic=1") == (1, 256)


@pytest.mark.parametrize("value", [True, False, "2.0", 2.0, 0, 3, "two", ""])
def test_any_other_value_is_refused(tmp_path, capsys, value):
    message = "arithmetic cannot be .*: expected 1, 2"
    with pytest.raises(SettingError, match=message):
        EngineArgs("m", arithmetic=value)
    (path := tmp_path / "a.yaml").write_text(f"arithmetic: {value!r}\n")
    with pytest.raises(SettingError, match=f"line 1: {message}"):
        EngineArgs.from_config(path)
    with pytest.raises(SystemExit, match="2"):
        main(["plan", "m", f"--arithmetic={value}"])
    assert "expected 1, 2" in capsys.readouterr().err


def test_a_plan_is_for_the_devices_that_would_run(config_only, capsys, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: 0)
    assert plan(capsys, config_only) == (1, 256)
    assert plan(capsys, config_only, "--device=cuda") == (2, 272)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 1)
    assert plan(capsys, config_only, "-tp=4", "-dp=2") == (2, 272)
    assert plan(capsys, config_only, "--device=cpu") == (1, 256)


@pytest.mark.parametrize("family", models.FAMILIES)
def test_the_first_families_default_to_1_on_cpus_alone(family_model, family):
    others = {"tensor_parallel_size": 2, "dtype": "float32", "enforce_eager": True}
    for settings in ({}, others | {"load_as_v1": True}):
        args = EngineArgs(family_model(family), **settings)
        model = find_model(args)
        assert [choose_arithmetic(args, model, gpus) for gpus in (False, True)] == [1, 2]


def test_any_other_family_defaults_to_2(tiny):
    model = find_model(args := EngineArgs(tiny))
    model = dataclasses.replace(model, config=model.config | {"model_type": "mixtral"})
    assert choose_arithmetic(args, model, gpus=False) == 2


def test_a_gpu_that_is_found_gets_2(tiny, gpus, monkeypatch):
    def report(self, setup, group, seat):
        raise LookupError(setup.device, setup.arithmetic)

    monkeypatch.setattr("lockstep.workers.worker.Worker.__init__", report)
    with pytest.raises(LookupError, match=r"\('cuda', 2\)"):
        LLM(tiny)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_1_on_a_gpu_is_refused(tiny, gpus, nothing_starts, device, ranks):
    with pytest.raises(SettingError, match=r'arithmetic 1 runs on CPUs only.*device="cpu"'):
        LLM(tiny, arithmetic=1, device=device, tensor_parallel_size=ranks)


@pytest.mark.parametrize("settings", [{"device": "cpu", "arithmetic": 2}, {}])
def test_a_head_past_256_is_refused_in_2(config_only, gpus, nothing_starts, settings):
    models.edit_json(config_only / "config.json", head_dim=258)
    with pytest.raises(SettingError, match=r"at most 256 .* has 258; .*arithmetic=1"):
        LLM(config_only, tensor_parallel_size=2, **settings)


def test_the_cache_is_sized_for_the_version(tiny):
    def positions(arithmetic):
        with LLM(tiny, device="cpu", arithmetic=arithmetic, **room) as llm:
            return llm.model_config.max_model_len

    room = {"kv_cache_memory_bytes": 256 * 256, "max_model_len": "auto"}
    assert (positions(1), positions(2)) == (256, 192)


@pytest.mark.parametrize(("arithmetic", "start"), [(None, "ls1-cpu-"), (2, "ls2-any-")])
def test_the_log_and_the_results_name_the_version(tiny, caplog, arithmetic, start):
    caplog.set_level("INFO", "lockstep")
    with LLM(tiny, device="cpu", arithmetic=arithmetic) as llm:
        [result] = llm.generate("Hi", use_tqdm=False)
    version, receipt = arithmetic or 1, result.receipt()
    assert caplog.messages[0].startswith(f"running arithmetic {version}, ")
    assert caplog.messages[0].endswith(result.fingerprint)
    assert result.fingerprint.startswith(start) and receipt["fingerprint"] == result.fingerprint
    assert receipt["model"]["arithmetic"] == version


@pytest.mark.parametrize("isa", cpu.instruction_sets())
def test_the_log_says_when_2_would_be_faster(tiny, caplog, monkeypatch, isa):
    """An AVX2 processor gains by 16-bit integers, and the portable kernels by nothing."""
    if isa not in ("avx2", "portable"):
        monkeypatch.setattr(cpu, "instruction_sets", lambda version=1: ["amx", isa][2 - version :])
    else:
        monkeypatch.setenv("LOCKSTEP_ISA", isa)
    caplog.set_level("INFO", "lockstep")
    with LLM(tiny, device="cpu"):
        assert ("arithmetic=2 would be faster" in caplog.text) == (isa != "portable")
