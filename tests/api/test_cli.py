import json
import shutil

import pytest

from lockstep import SamplingParams
from lockstep.api.cli.main import main


@pytest.fixture
def run(capsys):
    def run(*words):
        try:
            code = main([str(word) for word in words])
        except SystemExit as exit:
            code = exit.code
        return code, *capsys.readouterr()

    return run


def test_generate(run, tiny, llm):
    flags = "--model", tiny, "--sampling-seed", 4, "--max-tokens", 9, "--top-p", 0.9, "--ignore-eos"
    params = SamplingParams(seed=4, max_tokens=9, top_p=0.9, ignore_eos=True)
    [expected] = llm.chat([{"role": "user", "content": "Hi"}], params, use_tqdm=False)
    assert run("generate", *flags, "--chat", "Hi")[:2] == (0, expected.outputs[0].text + "\n")

    code, out, _ = run("generate", *flags, "--json", "x" * 2000, "Hi")
    bad, good = map(json.loads, out.splitlines())
    assert (code, bad["outputs"][0]["finish_reason"]) == (3, "error")
    assert good["outputs"][0]["token_ids"] == llm.generate("Hi", params)[0].outputs[0].token_ids


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--model", "/no/such"], "there is no folder '/no/such'"),
        (["-tp", "6"], "allows 1 to 5"),
        (["--top-p", "0"], "top_p must be"),
        (["--max-token-z", "0"], "did you mean --max-tokens"),
        (["--config", "/no/such.yaml"], "cannot be read"),
    ],
)
def test_a_mistake_is_one_line(run, tiny, words, message):
    code, out, err = run("generate", "Hi", "--model", tiny, *words)
    assert (code, out, err.count("\n")) == (2, "", 1)
    assert message in err


def test_plan_needs_only_the_config(run, tiny, tmp_path):
    shutil.copy(tiny / "config.json", tmp_path)
    code, out, _ = run("plan", tmp_path)
    rows = [line.split() for line in out.splitlines()[2:-1]]
    assert (code, [row[:3] for row in rows[:3]]) == (
        0,
        [["1", "6", "2"], ["2", "3", "1"], ["3", "2", "2"]],
    )
    assert len(rows) == 5 and rows[0][3:7] == ["268.2", "KiB", "256", "B"]


def test_config_check(run, tmp_path):
    (path := tmp_path / "a.yaml").write_text("max-model-len: 2k\n")
    assert run("config", "check", path) == (0, "max_model_len: 2000\n", "")
    path.write_text("max-model-le: 2k\n")
    assert run("config", "check", path)[0] == 2


def test_bench_throughput(run, tiny):
    sizes = "--input-len", 6, "--output-len", 3, "--num-prompts", 2
    code, out, _ = run("bench", "throughput", "--model", tiny, *sizes, "--json")
    figures = json.loads(out)
    assert code == 0
    assert figures["generated_tokens_per_second"] * figures["seconds"] == pytest.approx(6)
