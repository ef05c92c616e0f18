"""Ten equal greedy requests that arrive at random, on four ranks, with and without chunking."""

import random

from lockstep import EngineArgs, FlexibleArgumentParser, LLMEngine, SamplingParams

parser = EngineArgs.add_cli_args(FlexibleArgumentParser())
parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct", tensor_parallel_size=4)
parser.add_argument("--max-tokens", type=int, default=770, help="The length of each answer.")
args = parser.parse_args()
prompt = "Explain, at length and with examples, how a compiler turns source into machine code."
params = SamplingParams(temperature=0, max_tokens=args.max_tokens, ignore_eos=True)

answers = []
for chunked in (True, False):
    args.enable_chunked_prefill, args.max_num_batched_tokens = chunked, 16
    engine, waiting = LLMEngine.from_engine_args(EngineArgs.from_cli_args(args)), list(range(10))
    while waiting or engine.has_unfinished_requests():
        if waiting and random.random() < 0.05:
            engine.add_request(str(waiting.pop()), prompt, params)
        answers += [result.outputs[0] for result in engine.step() if result.finished]
    engine.shutdown()

assert [len(answer.token_ids) for answer in answers] == [args.max_tokens] * 20
assert all(answer == answers[0] for answer in answers)
print("all twenty answers are the same")
