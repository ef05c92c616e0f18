"""Every setting of an engine."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from msgspec import Meta

from lockstep.cluster.declaration import setting
from lockstep.scheduler.constraint import USUAL_GRAMMAR_WORK
from lockstep.scheduler.drafts import Speculation
from lockstep.scheduler.messages import LogprobsMode

Count = Annotated[int, Meta(ge=1)]
Positive = Annotated[float, Meta(gt=0, le=1e6)]
Date = Annotated[str, Meta(pattern=r"^\d{4}-\d\d-\d\d$")]
Quantization = Literal[
    "fp8", "int8", "int4",
    "awq", "auto_awq", "awq_marlin", "gptq", "auto_gptq", "gptq_marlin", "moe_wna16",
    "compressed-tensors", "fbgemm_fp8", "modelopt", "modelopt_fp4", "mxfp4", "gpt_oss_mxfp4",
]  # fmt: skip


@dataclass
class Settings:
    model: str = setting("", "A model on the Hugging Face Hub, or a folder.")
    tokenizer: str | None = setting(None, "A tokenizer other than the model's own.")
    revision: str | None = setting(None, "A branch, tag or commit of the model.")
    tokenizer_revision: str | None = setting(None, "The tokenizer's, if not the model's.")
    download_dir: str | None = setting(None, "Where downloads go, if not to the Hub's cache.")
    hf_overrides: dict[str, Any] | None = setting(None, "Fields that replace those of config.json.")
    load_as_v1: bool = setting(
        False,
        "Load the model as it was for receipts and jobs of version 1: a tied config's stored "
        "lm_head is ignored, and rotary overrides are not merged. It does not choose the "
        "arithmetic.",
    )
    generation_config: str = setting(
        "auto",
        "Where default sampling parameters come from: auto (the model's generation_config.json), "
        "vllm (nowhere) or a folder.",
    )
    override_generation_config: dict[str, Any] | None = setting(
        None, "Fields that replace those of the generation config."
    )
    chat_template: str | None = setting(None, "A Jinja chat template, or a file that holds one.")
    chat_template_content_format: Literal["auto", "string", "openai"] = setting(
        "auto", "Whether the template gets a message's content as text or as a list of parts."
    )
    chat_template_date: Date | None = setting(
        None, "The date, as YYYY-MM-DD, that a chat template sees in place of today's."
    )
    dtype: Literal["auto", "bfloat16", "float16", "half", "float32", "float"] = setting(
        "auto", "The arithmetic is always bf16; asking for another type gives a warning."
    )
    device: Literal["auto", "cpu", "cuda"] = setting(
        "auto", "What the ranks compute on. auto takes GPUs if the host or the cluster has any."
    )
    seed: int = setting(0, "Offline, the seeds of requests that have none derive from this.")

    max_model_len: Count | Literal["auto"] | None = setting(
        None,
        "The most tokens in a prompt and its answer together. By default, the model's. auto or -1 "
        "is the longest that the KV cache holds.",
    )
    max_num_seqs: Count = setting(256, "The most requests that a replica runs in one step.")
    max_num_batched_tokens: Count = setting(2048, "The most tokens that one step computes.")
    max_step_share: Count | None = setting(
        None,
        "While requests of the server or of AsyncLLM share a step, the tokens that the larger ones "
        "get between them beyond what the smallest takes. By default 12 on CPUs, and half of "
        "max_num_batched_tokens on GPUs.",
    )
    max_logprobs: Annotated[int, Meta(ge=-1)] = setting(
        20, "The most alternatives that a request may ask for; -1 for no limit."
    )
    max_grammar_work: Annotated[int, Meta(ge=1_000_000, le=1 << 31)] = setting(
        USUAL_GRAMMAR_WORK,
        "The most work, in llguidance's units of lexer fuel, that a grammar may do for one answer.",
    )
    enable_prefix_caching: bool = setting(True, "Reuse the keys and values of shared prefixes.")
    enable_chunked_prefill: bool = setting(True, "Split a prompt over steps to keep the budget.")
    kv_cache_memory_bytes: Count | None = setting(
        None, "Each rank's KV cache. By default on CPUs, half the memory that the weights leave."
    )
    gpu_memory_utilization: Annotated[float, Meta(gt=0, le=1)] = setting(
        0.9, "The share of each GPU's memory that a rank may fill."
    )
    enforce_eager: bool = setting(False, "Do without CUDA graphs, and replays on a CPU.")
    speculative_config: Speculation | None = setting(
        None,
        "Drafts from n-grams of a request's own text, which change no bit. On by default on CPUs; "
        '{"num_speculative_tokens": 0} turns it off.',
    )

    tensor_parallel_size: Count = setting(
        1, "Ranks in each replica, or in each of its stages.", "-tp"
    )
    data_parallel_size: Count = setting(1, "Replicas, each a driver with its ranks.", "-dp")
    distributed_executor_backend: Literal["ray", "mp", "uni"] | None = setting(
        None,
        "ray makes even one rank an actor. mp and uni stay on this host even if a cluster is at "
        "hand.",
    )
    ray_address: str | None = setting(
        None,
        "The cluster to join, such as auto. By default, the one in RAY_ADDRESS or that the program "
        "has joined, or else a private one.",
    )
    placement: Literal["pack", "spread"] = setting(
        "pack", "Put a replica's ranks on as few hosts as possible, or on as many."
    )
    cpus_per_rank: Positive | None = setting(
        None,
        "CPUs that a rank reserves, and threads that it runs. By default it reserves one, and a "
        "host's ranks share out its cores.",
    )
    resources_per_rank: dict[str, Positive] | None = setting(
        None, "Other Ray resources that each rank reserves."
    )
    network_interface: str | None = setting(
        None, "The interface that ranks talk over. By default, the one with Ray's address."
    )

    placement_timeout: Positive = setting(
        300.0, "Seconds to wait at start for room on the cluster."
    )
    rendezvous_timeout: Positive = setting(
        120.0, "Seconds that ranks may take to connect through NCCL or Gloo at start."
    )
    heartbeat_timeout: Positive = setting(
        10.0, "Seconds of silence after which a rank or driver counts as frozen or cut off."
    )
    step_timeout: Positive = setting(
        60.0, "Seconds that a step may take, beyond an allowance for its size."
    )
    max_restarts: Annotated[int, Meta(ge=0)] = setting(
        8, "Faults in a row, with no token between them, to recover from. 0 raises at the first."
    )
    capacity_timeout: Positive = setting(
        600.0, "Seconds to wait, while no replica can serve, for hosts to come back."
    )

    arithmetic: Literal[1, 2] | None = setting(
        None,
        "The version of the arithmetic. 2 has the same bits on every CPU and GPU, and 1 runs on "
        "CPUs only. By default 2 if any rank is on a GPU, and otherwise 1 for the families that "
        "have it, unless they are quantised.",
    )
    accelerator_type: Annotated[str, Meta(pattern=r"^[\w.-]+\Z")] | None = setting(
        None,
        "The model of GPU that the ranks must have, as Ray names it. By default, any.",
        expected="Ray's name for a model of GPU, such as A100, H100 or L4",
    )
    replicas: Annotated[list[dict[str, Any]], Meta(min_length=1)] | None = setting(
        None,
        "Replicas that differ, in place of data_parallel_size: a list whose entries each give a "
        'count and settings of their own, as in [{"device": "cuda", "count": 2}, '
        '{"device": "cpu"}]. They inherit the rest.',
        expected='a list of entries such as {"device": "cuda", "count": 2}; '
        "for a number of equal replicas, set data_parallel_size",
    )
    async_scheduling: bool | None = setting(
        None,
        "Schedule each step while the one before it runs, which changes no bit. On by default, "
        "except for a CPU rank in the caller's process.",
        unset="auto",
    )
    max_cudagraph_capture_size: Annotated[int, Meta(ge=0)] | None = setting(
        None,
        "Steps of up to this many tokens run as CUDA graphs. By default, and at most, 512.",
        unset="-1 False",
    )
    pipeline_parallel_size: Count = setting(
        1,
        "Stages of layers in each replica, each with tensor_parallel_size ranks.",
        "-pp",
        unset="0 False",
    )
    pipeline_layers: Annotated[list[Count], Meta(min_length=1)] | None = setting(
        None,
        "How many layers each stage has, as in [42, 38]. By default, stages have equal work.",
        expected="a list with each stage's number of layers, such as [42, 38]",
    )
    enable_expert_parallel: bool = setting(
        False,
        "Give each rank whole experts, in place of slices of every expert. It changes no bit.",
        "-ep",
    )
    quantization: Quantization | None = setting(
        None,
        "fp8, int8 or int4 quantises an unquantised checkpoint as it loads. A quantised checkpoint "
        "needs no setting, and vLLM's name for its method is only checked against it.",
        "-q",
        unset="None False 0",
    )
    logprobs_mode: LogprobsMode = setting(
        "raw_logprobs",
        "What an answer's logprobs hold. The processed modes come after penalties, masks, the "
        "temperature and the cuts. No mode changes a token.",
    )
    weight_staging_dir: str | None = setting(
        None,
        "Where the engine keeps the weights of an update, in a file without a name. By default, "
        "the folder for temporary files.",
    )
    weight_transfer_timeout: Positive = setting(
        300.0, "Seconds for which a trainer that sends weights through NCCL may be silent."
    )
    scheduling_policy: Literal["fcfs", "priority"] = setting(
        "fcfs",
        "With priority, requests with a lower priority number go first. It changes no bit.",
        unset="0 False",
    )
    audit_fraction: Annotated[float, Meta(ge=0, le=1)] = setting(
        0.0,
        "The share of finished answers that are computed again, on another replica if there is "
        "one, to find faults that all ranks share.",
    )
