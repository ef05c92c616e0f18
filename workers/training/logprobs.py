"""The sampler's logprobs, with a gradient."""

import math
from typing import Any

import numpy as np
import torch

from lockstep.kernels.sampling import EDIT, ROW, SampleBatch
from lockstep.workers.training.devices import as_array, backend_for

_GREEDY = 1e-5  # A lower temperature divides nothing.
_PIECE = 1 << 22  # logits at a time


def _scaled(logits: torch.Tensor, temperatures: torch.Tensor) -> torch.Tensor:
    """By a tensor, since a GPU would multiply by a number's reciprocal."""
    return logits.float() / temperatures[:, None]


def _pieces(logits: torch.Tensor) -> list[slice]:
    step = max(_PIECE // logits.shape[1], 1) * (16 if logits.is_cuda else 1)
    return [slice(at, at + step) for at in range(0, len(logits), step)]


def _scores(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    backend, width = backend_for(logits.device), logits.shape[1]
    rows = np.zeros(len(tokens), ROW)
    rows["target"], rows["vocabulary"] = tokens.cpu().numpy(), width
    rows["alternatives"] = rows["mask"] = -1
    lists = np.zeros(0, EDIT), np.zeros(0, np.int32), np.zeros((0, -(-width // 32)), np.uint32)
    with torch.cuda.device_of(logits):
        samples = backend.sample(as_array(backend, logits), SampleBatch(rows, *lists))
    return torch.from_numpy(np.where(samples.tokens < 0, np.float32(np.nan), samples.logprobs))


class _Logprobs(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, logits: torch.Tensor, tokens: torch.Tensor, temperatures: torch.Tensor
    ) -> torch.Tensor:
        context.save_for_backward(logits, tokens, temperatures)
        scores = torch.empty(len(tokens), dtype=torch.float32, device=logits.device)
        for own in _pieces(logits):
            scores[own] = _scores(_scaled(logits[own], temperatures[own]), tokens[own])
        return scores

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None, None]:
        logits, tokens, temperatures = context.saved_tensors
        result, weights = torch.empty_like(logits), (gradient / temperatures)[:, None]
        for own in _pieces(logits):
            shares = _scaled(logits[own], temperatures[own]).softmax(1).mul_(-weights[own])
            result[own] = shares.scatter_add_(1, tokens[own, None], weights[own])
        return result, None, None


def logprobs(
    logits: torch.Tensor, token_ids: torch.Tensor, temperature: float | torch.Tensor = 1.0
) -> torch.Tensor:
    """The float32 logprob of each of `token_ids`, given the `logits` at the same index.

    With the request's temperature, they have the bits of the engine's `processed_logprobs`, and at
    1 those of its `raw_logprobs`. A tensor of temperatures is broadcast against `token_ids`.
    """
    if logits.dtype not in (torch.float32, torch.float64):
        raise ValueError(f"the logits are {logits.dtype}; a matched model gives float32 ones")
    tokens, width = torch.as_tensor(token_ids, device=logits.device), logits.shape[-1]
    if tokens.shape != logits.shape[:-1] or tokens.is_floating_point():
        raise ValueError(
            f"logits of the shape {list(logits.shape)} need integer token_ids of the shape "
            f"{list(logits.shape[:-1])}, not {tokens.dtype} of {list(tokens.shape)}"
        )
    if ((tokens < 0) | (tokens >= width)).any():
        raise ValueError(f"token_ids must be 0 to {width - 1}; put any id where there is padding")
    asked = torch.as_tensor(temperature, dtype=torch.float64, device=logits.device)
    if not ((asked >= 0) & (asked < math.inf)).all():
        raise ValueError(f"temperature must be finite and not negative, not {temperature}")
    temperatures = torch.where(asked < _GREEDY, 1, asked).float().expand(tokens.shape)
    flat = logits.reshape(-1, width), tokens.reshape(-1).long(), temperatures.reshape(-1)
    scores: torch.Tensor = torch.compiler.disable(_Logprobs.apply)(*flat)
    return scores.view(tokens.shape)
