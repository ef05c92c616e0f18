"""Answers a few prompts on whatever a deployment's YAML describes.

ray job submit --working-dir . -- python scripts/example_job.py --config configs/cpu-cluster.yaml
"""

import hashlib

from lockstep import LLM, EngineArgs, FlexibleArgumentParser, SamplingParams

PROMPTS = ["The capital of France is", "def fibonacci(n):", "Three reasons to learn Latin:"]

args = EngineArgs.add_cli_args(FlexibleArgumentParser(description=__doc__)).parse_args()
with LLM.from_engine_args(EngineArgs.from_cli_args(args)) as llm:
    params = SamplingParams(temperature=0.7, top_p=0.9, seed=1, max_tokens=24)
    results = llm.generate(PROMPTS, params, use_tqdm=False, on_error="raise")
    print("ranks:", *llm.llm_engine.status().replicas[0].ranks)

digest = hashlib.sha256()
for result in results:
    [output] = result.outputs
    print(f"{result.prompt!r} -> {output.text!r}")
    digest.update(repr((output.token_ids, output.token_logprobs)).encode())
print("fingerprint:", llm.fingerprint)
print("hash:", digest.hexdigest()[:16])
