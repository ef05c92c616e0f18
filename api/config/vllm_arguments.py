"""vLLM's engine and server arguments that are not settings here. docs/settings.md lists them."""

from collections.abc import Mapping
from typing import Any

from lockstep.cluster.declaration import SettingError

_words = str.split

WITHOUT_MEANING = frozenset(
    _words(
        """
    aggregate_engine_logging all2all_backend allow_deprecated_quantization allowed_headers
    allowed_local_media_path allowed_media_domains allowed_methods api_server_count
    attention_backend attention_config block_size code_revision
    compilation_config cpu_distributed_timeout_seconds cudagraph_capture_sizes data_parallel_backend
    disable_access_log_for_endpoints disable_async_output_proc disable_cascade_attn
    disable_custom_all_reduce disable_fastapi_docs disable_frontend_multiprocessing
    disable_hybrid_kv_cache_manager disable_log_requests disable_log_stats
    distributed_timeout_seconds enable_flashinfer_autotune enable_log_deltas enable_log_outputs
    enable_log_requests enable_offline_docs enable_prompt_tokens_details enable_request_id_headers
    enable_server_load_tracking enable_sleep_mode enable_tokenizer_info_endpoint
    guided_decoding_backend
    ignore_patterns kernel_config language_model_only limit_mm_per_prompt linear_backend
    log_error_stack long_prefill_token_threshold lora_dtype max_cpu_loras
    max_log_len max_lora_rank max_loras max_parallel_loading_workers max_seq_len_to_capture
    mm_processor_cache_gb mm_processor_kwargs model_impl moe_backend num_scheduler_steps
    optimization_level performance_mode prefix_caching_hash_algo safetensors_load_strategy
    skip_mm_profiling skip_tokenizer_init stream_interval swap_space tokenizer_mode
    trust_remote_code use_tqdm_on_load use_v2_block_manager worker_use_ray
    """
    )
)
"""Any value is accepted: they tune what Lockstep does not have, and change no answer."""

NEUTRAL: Mapping[str, tuple[Any, ...]] = {
    "config_format": ("auto", "hf"),
    "convert": ("auto", "none"),
    "decode_context_parallel_size": (1,),
    "kv_cache_dtype": ("auto", "bfloat16"),
    "load_format": ("auto", "hf", "safetensors", "pt"),
    "nnodes": (1,),
    "prefill_context_parallel_size": (1,),
    "response_role": ("assistant",),
    "runner": ("auto", "generate"),
    "task": ("auto", "generate"),
    "weight_transfer_config": ({"backend": "nccl"}, '{"backend": "nccl"}', '{"backend":"nccl"}'),
    "worker_cls": ("auto",),
} | dict.fromkeys(
    _words(
        """
    additional_config allow_credentials cpu_offload_gb data_parallel_address
    data_parallel_external_lb data_parallel_hybrid_lb data_parallel_rank data_parallel_size_local
    disable_sliding_window enable_dbo enable_eplb enable_force_include_usage
    enable_lora enable_mm_embeds enable_prompt_embeds enable_return_routed_experts
    enable_ssl_refresh fully_sharded_loras grpc_port headless hf_config_path hf_token
    io_processor_plugin kv_events_config kv_offloading_size kv_transfer_config log_config_file
    logits_processors lora_modules middleware model_loader_extra_config node_rank
    num_gpu_blocks_override offload_group_size otlp_traces_endpoint pooler_config profiler_config
    quantization_config ray_workers_use_nsight reasoning_parser_plugin
    return_sampling_mask scheduler_cls spec_method spec_model spec_tokens ssl_ca_certs ssl_cert_reqs
    ssl_ciphers structured_outputs_config tokens_only tool_parser_plugin tool_server
    trust_request_chat_template uds watermark_config worker_extension_cls
    """
    ),
    (),
)
"""Features that Lockstep lacks. Each is accepted when it is off, or has one of these values."""

NAMES = WITHOUT_MEANING | NEUTRAL.keys()

_INSTEAD = {
    "hf_token": "set HF_TOKEN",
    "num_gpu_blocks_override": "set kv_cache_memory_bytes",
    "nnodes": "set ray_address, and ranks go to any host of the cluster",
}


def is_switch(name: str) -> bool:
    switches: tuple[str, ...] = ("language_model_only", "worker_use_ray")
    switches += ("allow_credentials", "headless", "log_error_stack", "tokens_only")
    return name in switches or name.startswith(("enable_", "disable_", "skip_", "trust_", "use_"))


def check(name: str, value: Any) -> None:
    if name == "weight_transfer_config" and hasattr(value, "backend"):
        value = {"backend": value.backend}
    if name in WITHOUT_MEANING or not value or value in NEUTRAL[name]:
        return
    instead = _INSTEAD.get(name)
    asked = name if name == "hf_token" else f"{name}={value!r}"
    raise SettingError(f"Lockstep does not support {asked}" + (f"; {instead}" if instead else ""))
