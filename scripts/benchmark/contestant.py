"""One engine, in a process and a Python of its own.

Run as `contestant.py KIND MODEL OPTIONS`. Each line of input is a JSON job, and each answer has the
seconds that the job took and the tokens that it made.
"""

import json
import os
import sys
import time
from collections.abc import Callable
from importlib import import_module
from typing import Any

Generate = Callable[[list[list[int]], int, dict[str, Any]], list[list[int]]]


def like_vllm(package: str, model: str, options: dict[str, Any]) -> tuple[Generate, str]:
    module = import_module(package)
    llm = module.LLM(model, **options)

    def generate(
        prompts: list[list[int]], tokens: int, sampling: dict[str, Any]
    ) -> list[list[int]]:
        """Under "lengths", each prompt may have its own. With logprobs, they follow the tokens."""
        params = [
            module.SamplingParams(
                **{"temperature": 0, **sampling}, max_tokens=length, ignore_eos=True
            )
            for length in sampling.pop("lengths", [tokens] * len(prompts))
        ]
        results = llm.generate([{"prompt_token_ids": p} for p in prompts], params, use_tqdm=False)
        outputs = [result.outputs[0] for result in results]
        return [
            [
                *o.token_ids,
                *(
                    at[token].logprob
                    for token, at in zip(o.token_ids, o.logprobs or (), strict=False)
                ),
            ]
            for o in outputs
        ]

    return generate, module.__version__


def transformers(_: str, model: str, options: dict[str, Any]) -> tuple[Generate, str]:
    torch, hf = import_module("torch"), import_module("transformers")
    hf.AutoTokenizer.from_pretrained(model)  # As the others do, for the time to start.
    loaded = hf.AutoModelForCausalLM.from_pretrained(model, dtype=getattr(torch, options["dtype"]))
    loaded.generation_config.eos_token_id = None

    def generate(prompts: list[list[int]], tokens: int, _: dict[str, Any]) -> list[list[int]]:
        width = max(map(len, prompts))
        ids = torch.tensor([[-1] * (width - len(prompt)) + prompt for prompt in prompts])
        made = loaded.generate(
            ids.clamp(0), attention_mask=ids >= 0, max_new_tokens=tokens, do_sample=False
        )
        return list(made[:, width:].tolist())

    return generate, hf.__version__


def main() -> None:
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Engines print.
    kind, model, options = sys.argv[1], sys.argv[2], json.loads(sys.argv[3])
    generate, version = (transformers if kind == "transformers" else like_vllm)(
        kind, model, options
    )
    for line in sys.stdin:
        prompts, tokens, sampling = json.loads(line)
        start = time.perf_counter()
        made = generate(prompts, tokens, sampling)
        print(json.dumps([time.perf_counter() - start, made, version]), file=answers)


if __name__ == "__main__":
    main()
