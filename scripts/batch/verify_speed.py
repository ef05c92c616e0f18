"""How much faster it is to verify a 256-token answer than to generate it alone."""

import statistics
import time

from lockstep import LLM, EngineArgs, FlexibleArgumentParser, SamplingParams

parser = EngineArgs.add_cli_args(FlexibleArgumentParser(description=__doc__))
parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
question = [{"role": "user", "content": "Write a long story about a lighthouse keeper."}]
generating, verifying = [], []
with LLM.from_engine_args(EngineArgs.from_cli_args(parser.parse_args())) as llm:
    for seed in range(6):
        params = SamplingParams(temperature=0.8, seed=seed, max_tokens=256, ignore_eos=True)
        llm.reset_prefix_cache()
        start = time.perf_counter()
        [result] = llm.chat(question, params, use_tqdm=False)
        middle = time.perf_counter()
        [verdict] = llm.verify(result.receipt())
        if not verdict:
            raise SystemExit(f"the answer did not verify: {verdict}")
        if seed:  # The first warms up.
            generating.append(middle - start)
            verifying.append(time.perf_counter() - middle)

slow, fast = statistics.median(generating), statistics.median(verifying)
print(f"a prompt of {len(result.prompt_token_ids)} tokens; the medians of {len(verifying)} seeds")
print(f"generate {slow:.3f} s, verify {fast:.3f} s: {slow / fast:.1f} times faster")
