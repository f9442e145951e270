# What vLLM 0.36.0 adds to judged.yaml, which explains the verdicts. A model labelled them from
# vLLM's source.

AmdKernelsConfig:
  same: enabled serving_transient_gib disabled_routes indexer_max_ctx prefill_warmup

AttentionConfig:
  same: flashinfer_paged_backend

AuxOutputConfig:
  same: compact_layers object_key_prefix object_store object_store_extra_config

CacheConfig:
  model: sliding_window_cache_dtype

EPLBConfig:
  same: initial_placement rebalance

HiSparseConfig:
  refused: auto_total_host_mem_gib

KVEventsConfig:
  same: _frontend_endpoint

KVTransferConfig:
  refused: enable_kv_checksum

KernelConfig:
  section: amd_kernels
  same: deepep_v2_do_expand deepep_v2_do_cpu_sync

LoadConfig:
  same: release_weight_page_cache

MMTensorRefsConfig:
  same: azure_allowed_uri_prefix

ModelShareConfig:
  derived: peers  # it sets load_format
  same: ranks_per_node export port token_file token fallback

MultiModalConfig:
  same: mm_encoder_fp8_scale_save_every_wrap

MultiModalFeatureSpec:
  same: encoder_input_is_fallback shm_encoder_input_source

ParallelConfig:
  same: all2all_timeout_seconds

SchedulerConfig:
  same: enable_prefill_hold prefill_hold_ttft_weight prefill_hold_max_wait

SpeculativeConfig:
  same: prefill_skip_draft_verification draft_temperature_scale

SpeechToTextParams:
  prompt: transcript_mode

VllmConfig:
  section: model_share_config
