"""GRPO in which the trainer's logprobs are the rollout's, bit for bit.

It teaches a model to use short words. Every run ends with the same weights, even if a rank is
killed on the way: python scripts/grpo.py [--kill-at 10]
"""

import argparse
import os
import signal
from collections.abc import Iterator
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from lockstep import LLM, SamplingParams, training

PROMPTS = ["My favourite thing is", "Here is what I found:", "The answer is", "Note to self:"]
TEMPERATURE, SAMPLES, TOKENS = 0.9, 6, 12


def reward(text: str) -> float:
    return len(text.split()) / max(len(text), 1)


def train(llm: LLM, model: Any, updates: int, rate: float) -> Iterator[tuple[float, torch.Tensor]]:
    """Yields each update's mean reward, and every token's importance ratio."""
    torch.use_deterministic_algorithms(True)  # for the backward pass
    optimiser = torch.optim.AdamW(training.match(model).parameters(), rate, fused=True)
    for update in range(updates):
        params = SamplingParams(
            n=SAMPLES,
            temperature=TEMPERATURE,
            max_tokens=TOKENS,
            ignore_eos=True,
            seed=update * SAMPLES,
        )
        results = llm.generate(PROMPTS, params, use_tqdm=False, on_error="raise")
        answers = [answer for result in results for answer in result.outputs]
        rewards = torch.tensor([reward(answer.text) for answer in answers]).view(-1, SAMPLES)
        advantages = (rewards - rewards.mean(1, True)) / (rewards.std(1, keepdim=True) + 1e-4)

        whole = [r.prompt_token_ids + answer.token_ids for r in results for answer in r.outputs]
        batch = llm.get_tokenizer().pad({"input_ids": whole}, padding_side="left")
        batch = batch.convert_to_tensors("pt")
        logits = model(**batch, logits_to_keep=TOKENS + 1).logits[:, :-1]
        logprobs = training.logprobs(logits, batch.input_ids[:, -TOKENS:], TEMPERATURE)
        ratios = (logprobs - torch.tensor([answer.token_logprobs for answer in answers])).exp()
        assert logprobs.tolist() == [answer.token_logprobs for answer in answers]

        (-ratios * advantages.view(-1, 1)).mean().backward()
        optimiser.step()
        optimiser.zero_grad()
        llm.update_weights(model.named_parameters())
        yield rewards.mean().item(), ratios.detach()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--updates", type=int, default=20)
    parser.add_argument("--kill-at", type=int, help="Kill a rank after this many updates.")
    args = parser.parse_args()
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    with LLM(
        args.model, tensor_parallel_size=2, arithmetic=2, logprobs_mode="processed_logprobs"
    ) as llm:
        for done, (mean, ratios) in enumerate(train(llm, model, args.updates, 3e-5), 1):
            print(f"{done:3}: reward {mean:.3f}, importance ratios {ratios.unique().tolist()}")
            if done == args.kill_at:
                os.kill(llm.llm_engine.status().replicas[0].ranks[1].pid, signal.SIGKILL)
        restarts = llm.llm_engine.status().replicas[0].restarts
        print(f"after {restarts} restarts, the weights' fingerprint is {llm.fingerprint}")


if __name__ == "__main__":
    main()
