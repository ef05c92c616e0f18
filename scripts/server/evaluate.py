"""Runs lm-evaluation-harness at concurrency 1 and 16, and fails unless all results are equal.

Its tasks are sums made here: one scored by log-likelihood, and one by generation. Install
`lm_eval[api]` in an environment of its own, and name its command with --lm-eval.
"""

import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from launch import arguments, serving

TASKS = {
    "sums_choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc"}],
    },
    "sums_generate": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[label]}}",
        "generation_kwargs": {"until": ["\n"], "max_gen_toks": 12, "temperature": 0},
        "filter_list": [
            {
                "name": "bare",
                "filter": [{"function": "remove_whitespace"}, {"function": "take_first"}],
            }
        ],
        "metric_list": [{"metric": "exact_match"}],
    },
}


def write_tasks(folder: Path, questions: int) -> None:
    generator, rows = random.Random(0), []
    for a, b in generator.sample([(a, b) for a in range(1, 13) for b in range(1, 13)], questions):
        label = generator.randrange(4)
        choices = [str(a + b + index - label) for index in range(4)]
        question = f"2 + 3 = 5\n4 + 4 = 8\n{a} + {b} ="
        rows.append(json.dumps({"question": question, "choices": choices, "label": label}))
    (data := folder / "sums.jsonl").write_text("\n".join(rows))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(data)}, "cache_dir": str(folder / "cache")},
        "test_split": "test",
        "doc_to_text": "question",
    }
    for name, task in TASKS.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **common, **task}))


def evaluate(command: str, model: str, url: str, folder: Path, concurrency: int) -> tuple[Any, Any]:
    """The scores, and each sample's raw responses."""
    output = folder / f"at-{concurrency}"
    target = f"model={model},base_url={url}/v1/completions,num_concurrent={concurrency}"
    flags = ["--model=local-completions", f"--model_args={target}", f"--include_path={folder}"]
    flags += [f"--tasks={','.join(TASKS)}", f"--output_path={output}", "--log_samples"]
    subprocess.run([command, *flags], check=True, cwd=folder)
    [results] = output.rglob("results_*.json")
    samples = {
        (task, sample["doc_id"]): sample["resps"]
        for task in TASKS
        for path in output.rglob(f"samples_{task}_*.jsonl")
        for sample in map(json.loads, path.read_text().splitlines())
    }
    return json.loads(results.read_text())["results"], samples


def main() -> None:
    parser = arguments(__doc__)
    parser.add_argument("--lm-eval", default="lm_eval", metavar="COMMAND")
    parser.add_argument("--questions", type=int, default=40)
    args = parser.parse_args()
    with (
        serving(args.model, "--kv-cache-memory-bytes=512M") as (url, _),
        tempfile.TemporaryDirectory() as folder,
    ):
        write_tasks(Path(folder), args.questions)
        alone, together = (
            evaluate(args.lm_eval, args.model, url, Path(folder), n) for n in (1, 16)
        )
    equal = sum(responses == together[1].get(key) for key, responses in alone[1].items())
    print(f"scores at 1: {alone[0]}\nscores at 16: {together[0]}")
    print(f"{equal} of {len(TASKS) * args.questions} samples are equal")
    sys.exit(alone[0] != together[0] or equal != len(TASKS) * args.questions)


if __name__ == "__main__":
    main()
