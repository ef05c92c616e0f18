"""Measures what docs/training.md states: the gradient, a step, an update and shared scoring."""

import argparse
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from lockstep import LLM, SamplingParams, training

TEMPERATURE = 0.9


def seconds(work: Callable[..., object], *arguments: object) -> float:
    began = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - began


def plain_logprobs(logits: torch.Tensor, tokens: torch.Tensor, temperature: float) -> torch.Tensor:
    return (logits / temperature).log_softmax(-1).gather(-1, tokens[..., None])[..., 0]


class Trainer:
    def __init__(self, name: str, matched: bool) -> None:
        self.model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).train()
        self.logprobs = training.logprobs if matched else plain_logprobs
        if matched:
            training.match(self.model)
        self.optimiser = torch.optim.AdamW(self.model.parameters(), 1e-6, fused=True)

    def gradient(self, ids: torch.Tensor) -> list[torch.Tensor]:
        self.optimiser.zero_grad()
        scores = self.logprobs(self.model(ids).logits[:, :-1], ids[:, 1:], TEMPERATURE)
        (scores * torch.linspace(-1, 1, len(ids))[:, None]).mean().backward()
        return [parameter.grad.flatten() for parameter in self.model.parameters()]

    def step(self, ids: torch.Tensor) -> None:
        self.gradient(ids)
        self.optimiser.step()


def cosine(one: torch.Tensor, other: torch.Tensor) -> float:
    return torch.cosine_similarity(one.double(), other.double(), 0, 0).item()


def steps(name: str) -> None:
    text = (Path(__file__).parents[1] / "docs/architecture.md").read_text()
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0, :1024]
    trainers = Trainer(name, False), Trainer(name, True)
    plain, matched = (trainer.gradient(ids.view(8, 128)) for trainer in trainers)
    whole, least = cosine(torch.cat(plain), torch.cat(matched)), min(map(cosine, plain, matched))
    print(f"the gradient's cosine: {whole:.5f}, and {least:.5f} in the worst tensor")
    for batch in (ids[:256].view(4, 64), ids.view(8, 128)):
        rounds = [[seconds(trainer.step, batch) for trainer in trainers] for _ in range(4)][1:]
        own, ours = map(statistics.median, zip(*rounds, strict=True))
        print(f"a step of {batch.numel()} tokens: {ours:.2f} s, {ours / own:.2f} of {own:.2f} s")


def memory(llm: LLM) -> str:
    pids = {psutil.Process().pid, *(r.pid for r in llm.llm_engine.status().replicas[0].ranks)}
    processes = list(map(psutil.Process, pids))
    resident, files = (
        sum(p.memory_info().rss for p in processes),
        sum(p.num_fds() for p in processes),
    )
    return f"{resident >> 20} MiB and {files} open files"


def updates(name: str, ranks: int, count: int) -> None:
    program = f"import lockstep; lockstep.LLM({name!r}, arithmetic=2, tensor_parallel_size={ranks})"
    restart = min(seconds(subprocess.check_call, [sys.executable, "-c", program]) for _ in range(2))
    model, times = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), []
    with LLM(name, arithmetic=2, tensor_parallel_size=ranks) as llm:
        for done in range(1, count + 1):
            model.model.norm.weight.data *= 1.01
            times.append(seconds(llm.update_weights, model.named_parameters()))
            llm.generate("Hello", SamplingParams(max_tokens=2), use_tqdm=False)
            if done in (3, count):
                print(f"TP {ranks}, after {done} updates: {memory(llm)}")
    update = statistics.median(times)
    print(f"TP {ranks}: an update takes {update:.2f} s, {update / restart:.2f} of {restart:.1f} s")


def endings(name: str) -> None:
    params = SamplingParams(max_tokens=1, prompt_logprobs=1, temperature=0)
    with LLM(name, arithmetic=2) as llm:

        def score(count: int) -> None:
            prompt = torch.randint(100, 9000, (500,)).tolist()
            prompts = [prompt + torch.randint(100, 9000, (8,)).tolist() for _ in range(count)]
            llm.generate(prompts, params, use_tqdm=False)

        rounds = [[seconds(score, count) for count in (1, 4)] for _ in range(6)][1:]
    one, four = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"four endings of 8 tokens after 500: {four:.2f} s, {four / one:.2f} of one's {one:.2f} s"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--updates", type=int, default=100, help="At TP 2.")
    args = parser.parse_args()
    endings(args.model)
    updates(args.model, 1, 8)
    updates(args.model, 2, args.updates)
    steps(args.model)
