"""What a layer of Mistral-7B's width takes of a rank's memory, measured."""

import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.models import edit_json, write_wide_model

pytestmark = pytest.mark.slow

# Anonymous pages are the private ones: the mapped checkpoint is the host's page cache.
LOAD = """
import ctypes, re, sys
from pathlib import Path

from lockstep.cluster.model import find_model
from lockstep.cluster.settings import Settings
from lockstep.kernels.cpu.backend import CpuBackend
from lockstep.workers.loading.checkpoint import Checkpoint
from lockstep.workers.model.sharding import Shard
from lockstep.workers.model.weights import load_weights

def private():
    ctypes.CDLL(None).malloc_trim(0)  # What was freed is not held.
    return 1024 * int(re.search(r"RssAnon:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])

model = find_model(Settings(sys.argv[1], quantization=sys.argv[2] or None))
checkpoint = Checkpoint(model.source.weight_files(), model.spec)
shard, backend = Shard(checkpoint.spec), CpuBackend(2, arithmetic=2)
before = private()
weights = load_weights(checkpoint, shard, backend)
print(private() - before, shard.weight_bytes)
"""


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = write_wide_model(tmp_path_factory.mktemp("plain"), layers=1, vocab_size=272)
    yield folder
    (folder / "model.safetensors").unlink()


@pytest.fixture(scope="module")
def act_order(plain, tmp_path_factory):
    folder, tensors = tmp_path_factory.mktemp("gptq"), load_file(plain / "model.safetensors")
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        words, module = tensors.pop(name).view(torch.int32), name.removesuffix("weight")
        rows, inputs = len(words), 2 * words.shape[1]
        tensors[f"{module}qweight"] = words[: rows // 4].reshape(-1, rows)
        tensors[f"{module}qzeros"] = torch.zeros(inputs // 128, rows // 8, dtype=torch.int32)
        tensors[f"{module}scales"] = torch.full((inputs // 128, rows), 0.01).half()
        tensors[f"{module}g_idx"] = torch.arange(inputs).int() % (inputs // 128)
    save_file(tensors, folder / "model.safetensors")
    config = {"quant_method": "gptq", "bits": 4, "sym": False, "desc_act": True}
    shutil.copy(plain / "config.json", folder)
    edit_json(folder / "config.json", quantization_config=config)
    yield folder
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize(
    ("model", "quantization", "most"),
    [
        ("plain", "", 0.8),
        ("plain", "fp8", 0.56),
        ("plain", "int8", 0.56),
        ("plain", "int4", 0.3),
        ("act_order", "", 0.3),
    ],
)
def test_its_share_of_bf16s(request, plain, model, quantization, most):
    command = [sys.executable, "-c", LOAD, request.getfixturevalue(model), quantization]
    output = subprocess.check_output(command, env=os.environ | {"LOCKSTEP_WEIGHT_BITS": "12"})
    held, planned = map(int, output.split())
    in_bf16 = (plain / "model.safetensors").stat().st_size
    print(f"{model} {quantization}: {held / in_bf16:.3f} of bf16, {held / planned:.3f} of the plan")
    assert held <= most * in_bf16
    if most < 0.8:
        assert planned <= held < planned + (12 << 20)
