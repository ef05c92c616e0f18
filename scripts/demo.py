"""One answer, alone and in a batch, on two tensor-parallel ranks."""

from lockstep import LLM, SamplingParams

QUESTIONS = ["Why is the sky blue?", "Write a haiku about tides.", "What is 17 times 3?"]

chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
params = SamplingParams(temperature=0.7, top_p=0.9, seed=1, max_tokens=200)
with LLM("HuggingFaceTB/SmolLM2-135M-Instruct", tensor_parallel_size=2, device="cpu") as llm:
    alone = llm.chat(chats[0], params)[0].outputs[0]
    llm.reset_prefix_cache()
    batch = [result.outputs[0] for result in llm.chat(chats, params)]

for question, output in zip(QUESTIONS, batch, strict=True):
    print(f"\n> {question}\n{output.text}")
if (alone.token_ids, alone.token_logprobs) != (batch[0].token_ids, batch[0].token_logprobs):
    raise SystemExit("\nThe first answer changed in the batch.")
print(f"\nAlone and in the batch, the first answer has the same {len(alone.token_ids)} tokens")
print(f"and the same logprob bits. Fingerprint: {llm.fingerprint}")
