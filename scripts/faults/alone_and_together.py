"""Two greedy prompts of different lengths, each alone and then together."""

from lockstep import LLM, SamplingParams

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
prompts = ["Hello, my name is", "Write a long story about a lighthouse keeper who finds a map:"]
params = SamplingParams(temperature=0, max_tokens=200, use_beam_search=False, ignore_eos=True)
alone = [llm.generate(prompt, params)[0].outputs[0] for prompt in prompts]
assert [result.outputs[0] for result in llm.generate(prompts, params)] == alone
assert [len(output.token_logprobs) for output in alone] == [200, 200]
print("both answers are the same alone and together")
