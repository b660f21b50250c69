import json
from pathlib import Path

import pytest

import tiny
import tunewell
from tunewell.job import loading, zero

JOB = (
    "model=lab/model",
    "data.train=a.csv",
    "train={batch_size: 16, learning_rate: 1e-4, warmup: 5}",
)
SIZES = ("reduce_bucket_size", "stage3_prefetch_bucket_size", "stage3_param_persistence_threshold")


def job_with(config, *overrides):
    Path("ds.json").write_text(json.dumps({"zero_optimization": {"stage": 2}} | config))
    return loading.load(None, *JOB, "compute.deepspeed=ds.json", *overrides)


def test_auto_values_are_worked_out_and_the_others_kept():
    config = {
        "zero_optimization": {"stage": 3, "overlap_comm": True} | dict.fromkeys(SIZES, "auto")
    }
    found = zero.section(job_with(config), 100)
    assert [found[key] for key in (*SIZES, "overlap_comm")] == [10_000, 9000, 1000, True]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"train_batch_size": 8}, "train_batch_size is 8, but train.batch_size is 16"),
        ({"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2}, "x workers is 8"),
        ({"gradient_clipping": 0.5}, "train.clip is 1.0"),
        ({"fp16": {"enabled": True}}, "fp16.enabled"),
        ({"bf16": {"enabled": True}}, "bf16.enabled"),
        ({"optimizer": {"type": "Lamb"}}, "train.optimizer"),
        ({"optimizer": {"type": "AdamW", "params": {"lr": 0.1}}}, "optimizer.params.lr is 0.1"),
        ({"scheduler": {"type": "WarmupLR"}}, "train.schedule"),
        ({"scheduler": {"params": {"warmup_num_steps": 9}}}, "train.warmup is 5"),
        ({"zero_optimization": {"stage": 1}}, "must be 2 or 3"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "not to nvme"),
        (
            {"zero_optimization": {"stage": 3, "zero_quantized_gradients": True}},
            "change the result",
        ),
        ({"optimizer": 3}, "not laid out"),
    ],
)
def test_a_file_that_contradicts_the_job_is_refused(config, message):
    with pytest.raises(tunewell.Refused, match=message):
        zero.require_agreement(job_with(config, "compute.precision=fp32"), 100, 2)


def test_a_file_that_agrees_is_taken_and_the_jobs_own_keys_come_first():
    config = {"train_batch_size": 16, "gradient_clipping": "auto", "bf16": {"enabled": True},
              "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "betas": [0.9, 0.999]}}}  # fmt: skip
    job = job_with(config, "compute.deepspeed={stage: 3, offload: true}")
    zero.require_agreement(job, 100, 2)
    found = zero.section(job, 8)
    assert (found["stage"], found["offload_param"]) == (3, {"device": "cpu"})


def test_deepspeed_is_refused_without_its_extra_or_with_adafactor(model, monkeypatch):
    settings = (
        model("bert"),
        tiny.labelled(6),
        "compute.engine=deepspeed",
        "train.optimizer=adafactor",
    )
    for installed, message in (
        (None, "needs the deepspeed extra"),
        (pytest.__spec__, "Adafactor's factoring"),
    ):
        monkeypatch.setattr("tunewell.errors.find_spec", lambda _, found=installed: found)
        with pytest.raises(tunewell.Refused, match=message):
            tiny.train(*settings)


def test_an_option_has_one_spelling():
    written = {"stage": 3, "max_reuse_distance": 5, "prefetch_bucket_size": 7, "cpu_offload": True}
    job = job_with({"zero_optimization": written})
    found = zero.section(job, 100)
    assert (found["stage3_max_reuse_distance"], found["stage3_prefetch_bucket_size"]) == (5, 7)
    assert not written.keys() - {"stage"} & found.keys() and zero.stage_and_offload(job).offload
    job = job_with({"zero_optimization": written | {"stage3_max_reuse_distance": 6}})
    with pytest.raises(tunewell.Refused, match="are one option"):
        zero.require_agreement(job, 100, 2)


@pytest.mark.integration
def test_deepspeed_checks_a_file_before_launch_and_ignored_parts_are_named(model, capsys):
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig

    fields = DeepSpeedZeroConfig.model_fields
    assert {name for name, field in fields.items() if field.alias} == set(zero.ALIASED)
    job = (model("llama"), tiny.exchanges(8), "train.steps=2", "compute.deepspeed=ds.json")
    job_with({"zero_optimization": {"stage": 3, "overlap_com": True}})
    with pytest.raises(tunewell.Refused, match=r"refuses zero_optimization\.overlap_com"):
        tiny.train(*job)
    assert not tunewell.list()
    short = {"stage": 3, "overlap_comm": True, "sub_group_size": 0, "prefetch_bucket_size": "auto",
             "max_live_parameters": 0, "max_reuse_distance": 0, "gather_16bit_weights_on_model_save": True}  # fmt: skip
    job_with(
        {
            "zero_optimization": short,
            "flops_profiler": {"enabled": True},
            "wall_clock_breakdown": False,
        }
    )
    assert tiny.train(*job, "compute.device=cpu").state == "succeeded"
    assert "does not use 'flops_profiler'." in capsys.readouterr().err
