"""LLM serving on Ray whose answers never change.

Names load on first use, so a rank's process imports only what a rank needs.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lockstep.api.async_llm import AsyncLLM as AsyncLLM
    from lockstep.api.config.engine_args import AsyncEngineArgs as AsyncEngineArgs
    from lockstep.api.config.engine_args import EngineArgs as EngineArgs
    from lockstep.api.config.flags import FlexibleArgumentParser as FlexibleArgumentParser
    from lockstep.api.engine import LLMEngine as LLMEngine
    from lockstep.api.llm import LLM as LLM
    from lockstep.api.outputs import CompletionOutput as CompletionOutput
    from lockstep.api.outputs import FailedRequestsError as FailedRequestsError
    from lockstep.api.outputs import RequestOutput as RequestOutput
    from lockstep.api.request.inputs import PromptType as PromptType
    from lockstep.api.request.inputs import TextPrompt as TextPrompt
    from lockstep.api.request.inputs import TokensPrompt as TokensPrompt
    from lockstep.cluster.declaration import SettingError as SettingError
    from lockstep.cluster.errors import ClusterError as ClusterError
    from lockstep.cluster.errors import NoCapacityError as NoCapacityError
    from lockstep.cluster.errors import RankLostError as RankLostError
    from lockstep.cluster.errors import RankMismatchError as RankMismatchError
    from lockstep.scheduler.sampling_params import SamplingParams as SamplingParams
    from lockstep.workers.model.spec import ModelError as ModelError

    AsyncLLMEngine = AsyncLLM
    __version__: str

_HOMES = {
    "AsyncLLM": "api.async_llm",
    "AsyncLLMEngine": "api.async_llm",
    "LLMEngine": "api.engine",
    "AsyncEngineArgs": "api.config.engine_args",
    "EngineArgs": "api.config.engine_args",
    "FlexibleArgumentParser": "api.config.flags",
    "PromptType": "api.request.inputs",
    "TextPrompt": "api.request.inputs",
    "TokensPrompt": "api.request.inputs",
    "LLM": "api.llm",
    "CompletionOutput": "api.outputs",
    "FailedRequestsError": "api.outputs",
    "RequestOutput": "api.outputs",
    "SettingError": "cluster.declaration",
    "ClusterError": "cluster.errors",
    "NoCapacityError": "cluster.errors",
    "RankLostError": "cluster.errors",
    "RankMismatchError": "cluster.errors",
    "SamplingParams": "scheduler.sampling_params",
    "ModelError": "workers.model.spec",
}
__all__ = list(_HOMES)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name == "__version__":
            return import_module("importlib.metadata").version("lockstep-serve")
        if name not in _HOMES:
            raise AttributeError(f"module 'lockstep' has no attribute {name!r}")
        return getattr(import_module(f"lockstep.{_HOMES[name]}"), name)
