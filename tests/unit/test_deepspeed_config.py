"""Which of DeepSpeed's configs are refused, and whether the message names the feature and the setting."""

import pytest

from samestep._integrations.deepspeed_limits import why_config_refused


def zero(stage=3, **settings):
    return {"zero_optimization": {"stage": stage, **settings}}


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (zero(offload_param={"device": "nvme"}), "NVMe offload; take `zero_optimization.offload_param.device`"),
        (zero(offload_optimizer={"device": "cpu"}, offload_param={"device": "nvme"}), "NVMe offload"),
        (zero(2, offload_optimizer={"device": "cpu"}), "CPU offload"),
        (zero(2, cpu_offload=True), "CPU offload"),
        (zero(zero_hpz_partition_size=8), "ZeRO++"),
        (zero(stage3_use_all_reduce_for_fetch_params=True), "gathering by all-reduce"),
        (zero(2, zenflow={}), "ZenFlow"),
        (zero() | {"optimizer": {"type": "MUON"}}, "Muon"),
        (zero() | {"tensor_parallel": {"autotp_size": 2}}, "tensor parallelism"),
        (zero() | {"quantization": {"subchannel": {"enabled": True}}}, "quantized training"),
        (zero() | {"managed_gradient_accumulation": False}, "unmanaged accumulation"),
        (zero() | {"checkpoint": {"writer": {"type": "fast"}}}, "checkpoint writer"),
        (zero(1) | {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}}, "use stage 2"),
        (zero(0), "without ZeRO"),
        ({}, "without ZeRO"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_feature_that_is_not_protected_is_refused_by_name(config, words):
    assert words in why_config_refused(config)


@pytest.mark.parametrize(
    "config",
    [
        zero(offload_optimizer={"device": "none", "nvme_path": None}, offload_param={"device": "none"}),  # Accelerate's
        zero(zero_hpz_partition_size=1, zero_quantized_weights=False, reduce_bucket_size="auto"),
        zero(1) | {"bf16": {"enabled": "auto"}, "flops_profiler": {"enabled": False, "profile_step": 1}},
        zero(2) | {"bf16": {"enabled": True}, "data_types": {"grad_accum_dtype": "fp32"}},
    ],
)
def test_a_feature_that_is_switched_off_is_not_refused(config):
    assert why_config_refused(config) == ""
