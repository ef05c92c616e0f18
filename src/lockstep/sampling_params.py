"""vLLM's path for these names."""

from lockstep.scheduler.constraint import StructuredOutputsParams
from lockstep.scheduler.sampling_params import RequestOutputKind, SamplingParams

__all__ = ["RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]
