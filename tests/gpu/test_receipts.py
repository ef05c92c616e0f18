"""What the Triton backend answers, under the interpreter, is checked on the CPU."""

import json

import pytest

from lockstep import LLM, SamplingParams
from lockstep.api.cli.main import main
from tests.gpu.apart import interpreted
from tests.gpu.ranks import quick_start


@interpreted
def answer_on_a_gpu(model, path):
    params = SamplingParams(temperature=0.9, top_p=0.9, seed=5, max_tokens=3, ignore_eos=True)
    with quick_start(), LLM(model, device="cuda", enforce_eager=True, max_model_len=64) as llm:
        [result] = llm.generate("Hello", params, use_tqdm=False)
    path.write_text(json.dumps(result.receipt()))


@pytest.mark.slow
def test_a_gpus_receipt_verifies_on_the_cpu_and_a_tampered_one_does_not(tiny, llm_2, tmp_path):
    answer_on_a_gpu(model=tiny, path=(path := tmp_path / "receipt.json"))
    assert main(["verify", str(path), f"--model={tiny}", "--device=cpu"]) == 0

    receipt = json.loads(path.read_text())
    (first, second, third), marks = receipt["token_ids"], bytes.fromhex(receipt["logprob_marks"])
    changes = [
        {},
        {"token_ids": [first, second ^ 1, third]},
        {"logprob_marks": bytes([*marks[:2], marks[2] ^ 1]).hex()},
        {"logprob_digest": "0" * 64},
    ]
    verdicts = llm_2.verify([receipt | change for change in changes])
    assert [(verdict.status, verdict.position) for verdict in verdicts] == [
        ("verified", None),
        ("wrong", 1),
        ("wrong", 2),
        ("wrong", None),
    ]
