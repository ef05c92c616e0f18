"""Four ranks, low temperature and no seed: where ranks that sample for themselves part ways."""

from lockstep import LLM, SamplingParams

llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct", tensor_parallel_size=4, max_restarts=0)
params = SamplingParams(temperature=0.1, top_p=0.95, max_tokens=400, ignore_eos=True)
results = llm.generate(["Hello, my name is", "The future of AI is"], params, on_error="raise")
assert [len(result.outputs[0].token_ids) for result in results] == [400, 400]
print("four ranks agreed at each of 400 steps")
