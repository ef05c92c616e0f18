"""Counts the distinct answers to 1,000 equal greedy requests among random other traffic."""

import random

from lockstep import EngineArgs, FlexibleArgumentParser, LLMEngine, SamplingParams

parser = EngineArgs.add_cli_args(FlexibleArgumentParser(description=__doc__))
parser.add_argument("--max-tokens", type=int, default=32)
parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct", max_num_batched_tokens=200)
args = parser.parse_args()
engine, rng = LLMEngine.from_engine_args(EngineArgs.from_cli_args(args)), random.Random(args.seed)
greedy = SamplingParams(temperature=0, max_tokens=args.max_tokens)

names = [f"{kind} {i}" for kind, count in (("same", 1000), ("other", 300)) for i in range(count)]
rng.shuffle(names)
answers = []
while names or engine.has_unfinished_requests():
    for name in [names.pop() for _ in range(min(len(names), rng.choice([0, 0, 0, 1, 2, 9])))]:
        if name.startswith("same"):
            engine.add_request(name, "Richard Feynman was", greedy)
        else:
            prompt = rng.choices(range(engine.model_config.get_vocab_size()), k=rng.randint(1, 40))
            other = SamplingParams(top_p=rng.uniform(0.5, 1), max_tokens=rng.randint(1, 20))
            engine.add_request(name, prompt, other)
    done = [r.outputs[0] for r in engine.step() if r.finished and r.request_id.startswith("same")]
    answers += [(*output.token_ids, *output.token_logprobs) for output in done]

print(f"{len(answers)} requests, {len(set(answers))} distinct answers")
raise SystemExit(len(set(answers)) != 1)
