# Each of vLLM's settings and request fields, by what it does to KV. A model labelled them from the
# source of vLLM 0.35.0. judged-0.36.yaml has those that 0.36.0 adds.
#
# model     changes KV, and is in the model's name
# contents  says where something is. What lies there is in a name, and the place is not
# prompt    changes KV only through the prompt's tokens, media or adapter, which are in its name
# layout    changes how KV is stored. Layouts are compared by themselves
# refused   the connector does not start with it
# derived   follows from, or is part of, a field above
# section   a class that is judged by itself
# same      leaves a prompt's KV as it is, apart from rounding

AttentionConfig:
  model: indexer_kv_dtype use_non_causal
  layout: backend backend_per_kind
  refused: hisparse_config
  same: minimax_m3_msa_decode_backend flash_attn_version flash_attn_max_num_splits_for_cuda_graph
    tokenspeed_mla_min_split_kv tq_max_kv_splits_for_cuda_graph use_trtllm_attention
    disable_flashinfer_q_quantization mla_prefill_backend use_prefill_query_quantization
    trtllm_ragged_backend indexer_decode_cp indexer_sparse_logits indexer_logits_dtype
    sparse_mla_shard_q sparse_mla_shard_q_mode sparse_mla_shard_q_min_tokens minimax_m3_indexer_cp
    sparse_mla_force_mqa sparse_mla_prefill_workspace_factor flex_attn_block_m flex_attn_block_n
    flex_attn_q_block_size flex_attn_kv_block_size

AudioDummyOptions:
  same: count allow_embeds length

AuxOutputConfig:
  same: enable_return_routed_experts max_bytes

BaseDummyOptions:
  same: count allow_embeds

CUDAGraphCaptureDefaults:
  same: legacy_max_tokens max_prefill_tokens max_decode_requests max_decode_tokens

CacheConfig:
  model: cache_dtype kv_cache_dtype_skip_layers mamba_cache_dtype mamba_ssm_cache_dtype
    sliding_window
  layout: block_size kv_cache_layout mamba_page_size_padded skip_page_size_padded mamba_block_size
    replayssm_buffer_len use_replayssm use_kda_recoverssm swa_bounded_replay
    effective_attention_block_size
  prompt: prefix_caching_hash_algo prefix_match_unit hash_block_size
  derived: is_attention_free
  refused: kv_offloading_size
  same: user_specified_block_size gpu_memory_utilization num_gpu_blocks_override
    enable_prefix_caching prefix_cache_retention_interval enable_mamba_shared_prefix_checkpoint
    num_gpu_blocks num_cpu_blocks kv_cache_size_tokens kv_cache_max_concurrency
    cache_hit_alignment_tokens kv_sharing_fast_prefill kv_cache_memory_bytes
    enable_extensible_kv_cache kv_offloading_backend _block_size_resolved
    _extensible_kv_cache_resolved

CompilationConfig:
  same: mode debug_dump_path cache_dir compile_cache_save_format backend custom_ops
    ir_enable_torch_wrap splitting_ops compile_mm_encoder cudagraph_mm_encoder
    encoder_cudagraph_token_budgets encoder_cudagraph_max_token_budget
    encoder_cudagraph_max_vision_items_per_batch encoder_cudagraph_max_frames_per_batch
    cudagraph_decoder_replay decoder_replay_cudagraph_capture_sizes decoder_replay_trim_threshold
    compile_sizes compile_ranges_endpoints inductor_compile_config inductor_passes cudagraph_mode
    use_breakable_cudagraph cudagraph_num_of_warmups cudagraph_capture_sizes
    prefill_cudagraph_capture_token_sizes max_prefill_cudagraph_capture_tokens
    decode_cudagraph_capture_request_sizes max_decode_cudagraph_capture_requests
    max_decode_cudagraph_capture_tokens cudagraph_copy_inputs cudagraph_specialize_lora
    use_inductor_graph_partition pass_config max_cudagraph_capture_size dynamic_shapes_config
    local_cache_dir fast_moe_cold_start enabled_custom_ops disabled_custom_ops traced_files
    compilation_time encoder_compilation_time static_forward_context static_all_moe_layers

DeviceConfig:
  same: device device_type

DiffusionConfig:
  model: canvas_length model_options
  same: max_denoising_steps

DynamicShapesConfig:
  same: type evaluate_guards assume_32_bit_indexing

ECEventsConfig:
  same: publisher endpoint replay_endpoint buffer_steps hwm max_queue_size topic
    enable_ec_cache_events

ECTransferConfig:
  same: ec_connector engine_id ec_buffer_device ec_buffer_size ec_role ec_ip ec_port
    ec_connector_extra_config ec_connector_module_path mm_encoder_output_widths

EPLBConfig:
  same: window_size step_interval num_redundant_experts draft_num_redundant_experts log_balancedness
    log_balancedness_interval use_async policy communicator enable_migration_batching

EncoderCacheManagerConfig:
  same: encoder_cache_manager_cls manager_config

EngineCoreRequest:
  prompt: prompt_token_ids prompt_embeds prompt_is_token_ids mm_features lora_request cache_salt
  derived: block_hashes
  section: sampling_params pooling_params
  same: request_id arrival_time data_parallel_rank client_index current_wave priority trace_headers
    resumable external_req_id reasoning_ended reasoning_parser_kwargs abort_immediately session_id
    kv_hints

EngramConfig:
  same: cpu_offload disk_offload embedding_across_dp dp_shared_memory use_thp peer_group_size
    peer_group_transport peer_group_fetch peer_group_rdma_inflight peer_group_thp_dir
    peer_group_store

FaultToleranceConfig:
  same: engine_recovery_timeout_sec request_failure_policy

HiSparseConfig:
  same: device_buffer_size eager_host_mirror

ImageDummyOptions:
  same: count allow_embeds width height

IrOpPriorityConfig:
  same: rms_norm fused_add_rms_norm gelu_and_mul_sparse rotary_embedding rotary_embedding_query_only

KVEventsConfig:
  same: enable_kv_cache_events publisher endpoint replay_endpoint buffer_steps hwm max_queue_size
    topic

KVTransferConfig:
  same: kv_connector engine_id kv_buffer_device kv_role kv_port kv_connector_extra_config
    kv_connector_module_path enable_permute_local_kv kv_load_failure_policy

KernelConfig:
  same: ir_op_priority enable_flashinfer_autotune enable_flashinfer_mm_encoder_autotune
    enable_rocm_segmented_attn_autotune enable_rocm_aiter_gemm_warmup enable_cutedsl_warmup
    enable_jit_warmup monokernel moe_backend step5_attention_backend sparse_indexer_topk_backend
    flashinfer_sparse_mla_kernel linear_backend linear_backend_per_quant
    rdna_hybrid_w4a16_prefill_dequant b12x_moe_uncompressed_scales

LoRAConfig:
  prompt: lora_dtype target_modules enable_embedding_modules default_mm_loras
    enable_tower_connector_lora enable_mixed_moe_lora_format enable_moe_shared_loras
  same: max_lora_rank max_expert_lora_rank max_loras split_k_reduction fully_sharded_loras
    max_cpu_loras specialize_active_lora max_lora_cls_labels

LoRARequest:
  prompt: lora_name is_3d_lora_weight
  contents: lora_int_id lora_path load_inplace
  same: base_model_name

LoadConfig:
  model: load_format
  contents: download_dir ignore_patterns model_loader_extra_config
  same: safetensors_load_strategy safetensors_prefetch_num_threads safetensors_prefetch_block_size
    device use_tqdm_on_load pt_load_map_location shuffle_safetensors_files

LoggingConfig:
  same: log_level formatter configure_logging pylogging_config_file

MMTensorRefsConfig:
  same: s3_allowed_uri_prefix max_object_bytes max_request_bytes max_reserved_bytes
    max_concurrent_reads

MambaConfig:
  same: backend enable_stochastic_rounding stochastic_rounding_philox_rounds ssu_algorithm
    prefill_backend

ModelArchitectureConfig:
  derived: architectures model_type text_model_type hidden_size total_num_hidden_layers
    total_num_attention_heads head_size vocab_size total_num_kv_heads num_experts
    num_experts_per_token quantization_config is_deepseek_mla is_mm_prefix_lm rswa_window
    derived_max_model_len_and_key per_layer_overrides

ModelConfig:
  model: runner convert dtype seed max_model_len quantization quantization_config
    disable_sliding_window hf_overrides model_class_overrides model_impl
  contents: model model_weights trust_remote_code hf_config hf_text_config hf_config_path revision
    code_revision config_format
  prompt: tokenizer tokenizer_mode tokenizer_revision enable_prompt_embeds io_processor_plugin
  derived: word_embeddings_untied_by_checkpoint is_submodel_config spec_target_max_model_len
  section: pooler_config multimodal_config
  same: allowed_local_media_path allowed_media_domains allow_deprecated_quantization enforce_eager
    return_sampling_mask max_logprobs logprobs_mode use_fp64_gumbel enable_trace_replay
    skip_tokenizer_init served_model_name hf_token generation_config override_generation_config
    masked_token_ids sleep_preserve_parameter_names sleep_mode_backend sleep_mode_offload_cudagraph
    enable_nccl_comm_suspend checkpoint_prepare_on_startup enable_cumem_allocator logits_processors
    renderer_num_workers enable_sleep_mode

MultiModalConfig:
  model: mm_processor_kwargs media_io_kwargs video_pruning_rate video_pruning_method
    mm_encoder_attn_dtype mm_encoder_fp8_scale_path
  prompt: enable_mm_embeds mm_device_do_normalize interleave_mm_strings allow_missing_mm_embeddings
    mm_processor_cache_type mm_hasher_algorithm
  same: language_model_only limit_per_prompt mm_processor_cache_gb mm_shm_cache_max_object_size_mb
    mm_shm_cache_buffer_name mm_encoder_only mm_encoder_tp_mode mm_encoder_attn_backend
    mm_encoder_fp8_scale_save_path mm_encoder_fp8_scale_save_margin skip_mm_profiling mm_tensor_ipc
    mm_ipc_gpu_memory_gb

MultiModalFeatureSpec:
  prompt: data modality mm_position
  contents: identifier mm_hash is_metadata_only
  same: skip_mm_cache

ObservabilityConfig:
  same: show_hidden_metrics_for_version otlp_traces_endpoint collect_detailed_traces
    per_request_spec_decode_metrics kv_cache_metrics kv_cache_metrics_sample
    custom_histogram_buckets cudagraph_metrics enable_layerwise_nvtx_tracing enable_mfu_metrics
    enable_mm_processor_stats enable_logging_iteration_details jit_monitor_mode jit_monitor_verbose

OffloadConfig:
  same: offload_backend uva prefetch

ParallelConfig:
  layout: tensor_parallel_size pipeline_parallel_size
  refused: prefill_context_parallel_size decode_context_parallel_size enable_elastic_ep
  section: eplb_config fault_tolerance_config
  same: data_parallel_size data_parallel_size_local data_parallel_rank data_parallel_rank_local
    data_parallel_master_ip data_parallel_rpc_port data_parallel_coordinator_startup_timeout_seconds
    dp_sync_interval data_parallel_master_port data_parallel_backend data_parallel_external_lb
    data_parallel_hybrid_lb is_moe_model enable_hc_sp enable_expert_parallel
    enable_batch_sharded_sampling enable_ep_weight_filter enable_eplb expert_placement_strategy
    all2all_backend _all2all_backend_auto_one_sided mori_ep_v2 max_parallel_loading_workers
    disable_custom_all_reduce enable_shm_tensor_arena elastic_ep_max_dp_size enable_dbo ubatch_size
    dbo_decode_token_threshold dbo_prefill_token_threshold dbo_schedule
    disable_nccl_for_dp_synchronization ray_workers_use_nsight ray_runtime_env placement_group
    distributed_executor_backend worker_cls worker_extension_cls master_addr master_port node_rank
    nnodes numa_bind _numa_bind_auto numa_bind_nodes numa_bind_cpus assigned_physical_gpu_ids
    distributed_timeout_seconds cpu_distributed_timeout_seconds world_size rank
    _data_parallel_master_port_list _coord_store_port dcp_kv_cache_interleave_size dcp_comm_backend
    dcp_q_replicate cp_kv_cache_interleave_size _allow_auto_resolve_cp_interleave_size
    data_parallel_index _api_process_count _api_process_rank enable_fault_tolerance

PassConfig:
  same: fuse_norm_quant fuse_act_quant fuse_attn_quant eliminate_noops fuse_allreduce_rms
    enable_qk_norm_rope_fusion fuse_rope_kvcache_cat_mla fuse_act_padding fuse_mla_dual_rms_norm
    fuse_rope_kvcache fuse_qk_norm_rope_kvcache rope_kvcache_fusion_max_token_num
    fi_allreduce_fusion_max_size_mb

PlaceholderRange:
  prompt: offset length is_embed

PoolerConfig:
  same: task pooling_type seq_pooling_type tok_pooling_type use_activation
    enable_flash_late_interaction dimensions enable_chunked_processing max_embed_len logit_mean
    logit_sigma step_tag_id returned_token_ids

PoolingParams:
  prompt: extra_kwargs
  same: use_activation dimensions step_tag_id returned_token_ids task requires_token_ids
    skip_reading_prefix_cache late_interaction_params output_kind late_chunking_params

PrefetchOffloadConfig:
  same: offload_group_size offload_num_in_group offload_prefetch_step offload_params

ProfilerConfig:
  same: profiler torch_profiler_dir torch_profiler_activities proton_profiler_dir proton_context
    proton_data proton_backend proton_mode proton_hook proton_output_format proton_graph_attribution
    torch_profiler_with_stack torch_profiler_with_flops torch_profiler_use_gzip
    torch_profiler_dump_cuda_time_total torch_profiler_record_shapes torch_profiler_with_memory
    capture_torch_profiler detailed_trace_annotation ignore_frontend delay_iterations max_iterations
    warmup_iterations active_iterations wait_iterations

PublisherConfig:
  same: publisher endpoint replay_endpoint buffer_steps hwm max_queue_size topic

QuantSpec:
  derived: weight activation hadamard_size fields_set

QuantizationConfigArgs:
  derived: linear moe ignore targets

Range:
  same: start end

ReasoningConfig:
  same: reasoning_parser reasoning_start_str reasoning_end_str _reasoning_start_token_ids
    _reasoning_end_token_ids _natural_reasoning_end_token_ids _enabled

Request:
  prompt: prompt_token_ids prompt_embeds prompt_is_token_ids mm_features lora_request cache_salt
  derived: block_hasher block_hashes
  section: sampling_params pooling_params
  same: request_id client_index arrival_time priority trace_headers resumable session_id
    reasoning_ended reasoning_parser_kwargs abort_immediately kv_hints

SamplingParams:
  same: n presence_penalty frequency_penalty repetition_penalty temperature watermarking top_p top_k
    min_p seed stop stop_token_ids ignore_eos max_tokens min_tokens logprobs prompt_logprobs
    prompt_logprob_token_ids prompt_logprob_start logprob_token_ids flat_logprobs detokenize
    skip_special_tokens spaces_between_special_tokens include_stop_str_in_output output_kind
    stream_interval skip_clone output_text_buffer_length _eos_token_id _all_stop_token_ids
    _watermarking_skipped _stop_token_ids_set structured_outputs logit_bias allowed_token_ids
    extra_args bad_words _bad_words_token_ids _detokenize_logprobs skip_reading_prefix_cache
    thinking_token_budget repetition_detection routed_experts_prompt_start trace_decode_token_ids

SchedulerConfig:
  layout: disable_hybrid_kv_cache_manager
  derived: runner_type is_multimodal_model
  same: max_num_batched_tokens max_num_scheduled_tokens max_num_seqs max_num_active_seqs
    max_num_inflight_kv_loads max_async_kv_loads_per_step long_prefill_token_threshold
    long_prefill_token_threshold_adaptive pp_microbatch_min_tokens max_num_queued_reqs
    max_num_queued_tokens enable_chunked_prefill max_num_encoder_input_tokens encoder_cache_size
    policy disable_chunked_mm_input scheduler_cls scheduler_reserve_full_isl watermark
    prefill_schedule_interval cache_aware_admission_window cache_aware_admission_threshold
    async_scheduling async_scheduling_depth stream_interval

SpeculativeConfig:
  model: method custom_method quantization kv_cache_dtype speculator_options
  contents: model subfolder revision code_revision draft_model_config draft_load_config
  layout: attention_backend draft_tensor_parallel_size
  derived: target_model_config target_parallel_config draft_parallel_config
  same: enforce_eager num_speculative_tokens draft_decode_context_parallel_size draft_enable_eplb
    resolved_draft_num_redundant_experts tensor_parallel_size moe_backend max_model_len
    index_share_for_mtp_iteration draft_lm_head_quantization use_local_argmax_reduction
    prompt_lookup_max prompt_lookup_min parallel_drafting num_speculative_tokens_per_batch_size
    suffix_decoding_max_tree_depth suffix_decoding_max_cached_requests suffix_decoding_corpus_tokens
    suffix_decoding_max_spec_factor suffix_decoding_min_token_prob rejection_sample_method
    synthetic_acceptance_rates synthetic_acceptance_length enable_adaptive_verification
    prefill_context_kv_only draft_sample_method dspark_draft_topk xpress_topc fly_window_size
    fly_entropy_threshold fly_entropy_top_k

SpeechToTextConfig:
  prompt: sample_rate audio_resample_method max_audio_clip_s overlap_chunk_second
    min_energy_split_window_size

SpeechToTextParams:
  prompt: audio stt_config model_config language hotwords task_type request_prompt to_language
    extra_args

StructuredOutputsConfig:
  same: backend disable_any_whitespace disable_additional_properties reasoning_parser
    reasoning_parser_plugin enable_in_reasoning

UVAOffloadConfig:
  same: cpu_offload_gb cpu_offload_params

VideoDummyOptions:
  same: count allow_embeds num_frames width height

VllmConfig:
  model: additional_config
  prompt: num_hash_lookahead_tokens
  derived: quant_config
  section: model_config cache_config parallel_config scheduler_config device_config load_config
    offload_config attention_config aux_output_config engram_config mamba_config kernel_config
    lora_config speculative_config watermark_config diffusion_config structured_outputs_config
    observability_config logging_config compilation_config profiler_config kv_transfer_config
    kv_events_config ec_events_config ec_transfer_config ec_manager_config reasoning_config
    weight_transfer_config watchdog_config
  same: instance_id optimization_level performance_mode shutdown_timeout

WatchdogConfig:
  same: timeout check_interval dump_dir

WatermarkConfig:
  same: key key_file algorithm alpha context_width deduplicate_contexts
    deduplicate_contexts_max_history prf allow_target_only_watermarking enforce

WeightTransferConfig:
  same: backend

_KVEventsToggle:
  same: enable_kv_cache_events
