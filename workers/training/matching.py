"""Gives a transformers model the engine's logits, and leaves it its own backward pass.

The values come from the engine's decoder. If a gradient is wanted, the model's own forward pass
runs too, only to record the graph that the gradient goes back through.
"""

import functools
import inspect
from types import MethodType
from typing import Any, TypeVar

import numpy as np
import torch
from transformers.modeling_outputs import CausalLMOutputWithPast

from lockstep.workers.model.spec import ModelError
from lockstep.workers.training.sequences import Sequences, find_sequences
from lockstep.workers.training.twin import Twin

_Model = TypeVar("_Model", bound=torch.nn.Module)

_NOISE = ("attention_dropout", "router_jitter_noise")
_OTHER_INPUTS = ("inputs_embeds", "pixel_values", "pixel_values_videos", "input_features")
_OTHER_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")


class _Instead(torch.autograd.Function):
    """Has the values of `exact`, and passes its gradient to `own`."""

    @staticmethod
    def forward(context: Any, own: torch.Tensor, exact: list[torch.Tensor]) -> torch.Tensor:
        context.dtype = own.dtype
        return exact.pop()

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> tuple[torch.Tensor, None]:
        return gradient.to(context.dtype), None


_instead: Any = _Instead.apply


def _refuse_call(model: Any, given: dict[str, Any]) -> None:
    for name in _OTHER_INPUTS:
        if given.get(name) is not None:
            raise ValueError(f"match takes only input_ids, and not {name}")
    if not isinstance(ids := given.get("input_ids"), torch.Tensor) or ids.ndim != 2:
        raise ValueError("match needs input_ids of the shape [batch, length]")
    if given.get("past_key_values") is not None or given.get("cache") is not None:
        raise ValueError(
            "a matched model keeps no cache of past_key_values; generate with the engine, or "
            "with use_cache=False"
        )
    if given.get("cu_seq_lens_q") is not None and given.get("position_ids") is None:
        raise ValueError("match finds packed sequences by position_ids, and not by cu_seq_lens_q")
    for name in _NOISE:
        if model.training and getattr(model.config, name, 0):
            raise ValueError(f"the engine has no {name}; set it to 0 to match")


def _exact_logits(
    model: Any, ids: torch.Tensor, sequences: Sequences, keep: int | torch.Tensor
) -> torch.Tensor:
    """Those of padding are zeros."""
    real = sequences.real
    columns = slice(-keep, None) if isinstance(keep, int) else keep.cpu().numpy()
    rows, kept = np.cumsum(real).reshape(real.shape)[:, columns] - 1, real[:, columns]
    logits: torch.Tensor = model.lockstep_twin.logits(
        model, ids.cpu().numpy()[real], sequences, rows[kept]
    )
    if kept.all():
        return logits.view(*kept.shape, logits.shape[1])
    padded = logits.new_zeros(*kept.shape, logits.shape[1])
    padded[torch.as_tensor(kept)] = logits
    return padded


def _forward(model: Any, given: dict[str, Any]) -> Any:
    _refuse_call(model, given)
    ids, labels = given["input_ids"], given.pop("labels", None)
    as_tuple = given.pop("return_dict", None) is False
    sequences = find_sequences(ids.shape, given.get("attention_mask"), given.get("position_ids"))
    exact = [_exact_logits(model, ids, sequences, given.get("logits_to_keep", 0))]
    learns = torch.is_grad_enabled() and any(p.requires_grad for p in model.parameters())
    more = any(given.get(name, getattr(model.config, name, False)) for name in _OTHER_OUTPUTS)
    if learns or more:
        if model.lockstep_twin.is_recurrent and (sequences.packed or sequences.has_gaps):
            raise ValueError(
                f"match cannot give a gradient for {model.config.model_type} with packed sequences "
                "or padding within one: its recurrent layers would carry their state across. Pad "
                "on the left or the right"
            )
        given |= sequences.for_transformers(ids.device) | {"use_cache": False, "return_dict": True}
        output = model.unmatched_forward(**given)
        fields = {**output, "logits": _instead(output.logits, exact)}
    else:
        output, fields = CausalLMOutputWithPast(), {"logits": exact[0]}
    if labels is not None:
        options = {
            name: given[name] for name in ("num_items_in_batch", "shift_labels") if name in given
        }
        loss = model.loss_function(fields["logits"], labels, fields["logits"].shape[-1], **options)
        if fields.get("aux_loss") is not None:
            loss = loss + model.config.router_aux_loss_coef * fields["aux_loss"]
        fields["loss"] = loss
    output = type(output)(**fields)
    return output.to_tuple() if as_tuple else output


def _unwrapped(model: Any) -> Any:
    for kind in (type(module) for module in model.modules()):
        for base in kind.__mro__:
            if base.__module__.startswith("peft."):
                raise ModelError("match does not support PEFT adapters; merge them, or train all")
            if base.__module__.startswith("torch.distributed.fsdp"):
                raise ModelError(
                    "match does not support FSDP, since it needs whole weights; use DDP"
                )
    while not hasattr(type(model), "get_output_embeddings"):
        inner = dict(model.named_children())
        if (wrapped := inner.get("module", inner.get("_orig_mod"))) is None:
            raise ModelError(f"match takes a model of transformers, not a {type(model).__name__}")
        model = wrapped
    if model.get_output_embeddings() is None:
        raise ModelError(f"match takes a causal language model, not a {type(model).__name__}")
    return model


def match(model: _Model, quantization: str | None = None) -> _Model:
    """From now on, the model's logits are those of an engine in arithmetic 2 with its weights.

    They are float32, whatever type the weights have. `quantization` is the engine's setting. It
    changes the model in place, and returns it. What cannot be matched raises a `ValueError`.
    """
    inner, twin = _unwrapped(model), Twin(quantization)
    twin.follow(inner)
    if not hasattr(inner, "lockstep_twin"):
        own = type(inner).forward
        names = list(inspect.signature(own).parameters)[1:]

        @functools.wraps(own)  # Trainers choose what to pass by its signature.
        def forward(self: Any, *arguments: Any, **named: Any) -> Any:
            given = dict(zip(names, arguments, strict=False), **named)
            return torch.compiler.disable(_forward)(self, given)

        inner.unmatched_forward, inner.forward = inner.forward, MethodType(forward, inner)
    inner.lockstep_twin = twin
    return model
