"""The keys of a quantization_config that cannot change what the stored tensors mean."""

# Which tool wrote the checkpoint, and where.
METADATA = (
    "autoround_version", "global_compression_ratio", "meta", "model_file_base_name",
    "model_name_or_path", "name_or_path", "producer", "provider",
)  # fmt: skip

# Which layers are quantized. Readers match these lists in different ways, and the stored tensors
# give the same fact exactly.
LAYER_LISTS = (
    "block_name_to_quantize", "exclude_modules", "ignore", "ignored_layers", "lm_head",
    "modules_in_block_to_quantize", "modules_to_convert", "modules_to_not_convert",
    "quant_block_list", "supported_types", "to_quant_block_names",
)  # fmt: skip

# How activations and the KV cache may be rounded at run time. cutegen keeps them in 16 bits, or
# rounds them no more coarsely.
ACTIVATIONS = (
    "act_bits", "act_data_type", "act_dynamic", "act_group_size", "act_per_tensor", "act_sym",
    "kv_cache_deployment_supported", "kv_cache_dtype", "kv_cache_quant_algo",
    "kv_cache_quantized_layers", "kv_cache_schema_version", "kv_cache_scheme",
    "static_attention_dtype", "static_attention_granularity", "static_kv_dtype",
    "static_kv_granularity",
)  # fmt: skip

# Which kernels another library should run.
KERNEL_CHOICES = (
    "dequantize", "disable_exllama", "disable_exllamav2", "do_fuse", "exllama_config",
    "fuse_max_seq_len", "max_input_length", "modules_to_fuse", "packed_modules_mapping",
    "use_cuda_fp16", "use_exllama", "use_exllama_v2",
)  # fmt: skip

# How GPTQ's, AWQ's and AutoRound's tools searched for the codes and scales.
CALIBRATION = (
    "act_group_aware", "amp", "batch_size", "cache_block_outputs", "damp_auto_increment",
    "damp_percent", "dataset", "duo_scaling", "enable_alg_ext", "enable_full_range",
    "enable_minmax_tuning", "enable_norm_bias_tuning", "enable_quanted_input",
    "enable_torch_compile", "fallback", "foem", "gptaq", "gradient_accumulate_steps", "hessian",
    "hyb_act", "iters", "low_gpu_mem_usage", "lr", "minmax_lr", "model_seqlen",
    "module_name_preceding_first_block", "mse", "n_samples", "nsamples", "pad_token_id",
    "scale_dtype", "seed", "seqlen", "static_groups", "tokenizer", "train_bs", "true_sequential",
    "use_quant_input",
)  # fmt: skip

# `sources` has read the method by the time that its reader runs.
FOR_EVERY_METHOD = (
    "quant_method",
    "method",
    *METADATA,
    *LAYER_LISTS,
    *ACTIVATIONS,
    *KERNEL_CHOICES,
)
