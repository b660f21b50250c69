"""tunewell.load, and which models it takes."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
import torch
import transformers

import tiny
import tunewell
from tunewell import Refused
from tunewell.hardware.cpu import heap
from tunewell.hardware.cpu.matmul import Backends
from tunewell.models.fast.decoding import keep_laid_out

LABELS = ["low", "mid", "high"]


@pytest.fixture
def classifier(model):
    return tunewell.load(model("bert", head=LABELS), "compute.precision=fp32")


@pytest.mark.parametrize(("kind", "options"), [("bert", {"head": LABELS}), ("llama", {})])
def test_the_hosts_threads_and_allocator_are_left_alone(model, monkeypatch, kind, options):
    folder, calls = model(kind, **options), []
    monkeypatch.setattr(torch, "set_num_threads", calls.append)
    for name in ("keep_freed_memory", "bound_kernel_caches"):
        monkeypatch.setattr(heap, name, lambda *_, name=name: calls.append(name))
    assert len(tunewell.load(folder).predict(["cold", "hot"], max_new_tokens=2)) == 2
    assert calls == []
    tunewell.predict(folder, [{"text": "cold"}], max_new_tokens=2)
    assert calls  # so the spies are in the right places


def test_texts_in_any_container_give_what_rows_and_files_give(classifier):
    texts = ["cold snow", "the sun, and/or rain.", "x" * 5000]
    rows = [{"text": text} for text in texts]
    expected = classifier.predict(rows, top_k=2)
    file = tiny.write("new rows.jsonl", rows)
    for data in (
        texts,
        tuple(texts),
        pd.Series(texts),
        pd.DataFrame(rows),
        file,
        Path(file),
        [file],
    ):
        assert classifier.predict(data, top_k=2) == expected
    assert classifier.predict(texts[0])[0]["label"] == expected[0]["label"]
    assert classifier.predict([]) == []


def test_a_mistyped_file_is_not_taken_for_a_text(classifier):
    with pytest.raises(Refused, match=r"nwe\.csv"):
        classifier.predict("nwe.csv")


def test_one_calls_overrides_and_faults_do_not_reach_the_next(classifier):
    rows = [{"text": "cold", "id": 1}, {"text": " ", "id": 2}]
    assert classifier.predict(rows, "data.on_bad_row=skip")[1] == {"error": "the text is empty"}
    with pytest.raises(Refused, match="2: the text is empty"):
        classifier.predict(rows)
    with pytest.raises(Refused, match=r"compute\.device can't be set for a model that is loaded"):
        classifier.predict(["cold"], "compute.device=cpu")
    assert classifier.predict([{"review": "cold", "id": 7}], keep=["id"])[0]["id"] == 7


def test_one_calls_template_does_not_reach_the_next(model):
    loaded, options = tunewell.load(model("llama")), {"max_new_tokens": 4}
    for rows in ([{"prompt": "cold"}], [{"instruction": "cold"}], [{"prompt": "cold"}]):
        assert loaded.predict(rows, **options) == tunewell.predict(model("llama"), rows, **options)


def test_a_plain_text_is_a_users_message_to_a_model_that_learned_conversations(model):
    turns = [{"role": "user", "content": "cold"}, {"role": "assistant", "content": "snow"}]
    loaded = tunewell.load(tiny.train(model("llama"), [{"messages": turns}] * 4, "train.steps=1"))
    expected = loaded.predict([{"messages": turns[:1]}], max_new_tokens=6)
    assert loaded.predict("cold", max_new_tokens=6) == expected


@pytest.mark.parametrize(
    ("kind", "auto_class"),
    [
        ("bert", transformers.AutoModelForMultipleChoice),
        ("gpt2", transformers.AutoModel),
    ],
)
def test_an_unknown_head_is_never_taken_for_a_language_model(model, kind, auto_class):
    shutil.copytree(model(kind), "other")
    saved = auto_class.from_config(transformers.AutoConfig.from_pretrained("other"))
    saved.save_pretrained("other")
    with pytest.raises(Refused, match=f"no head that tunewell can run .{type(saved).__name__}"):
        tunewell.load("other")


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_decoder_with_a_head_for_answers_marks_them_and_does_not_generate(model, kind):
    shutil.copytree(model(kind), "other")
    config = transformers.AutoConfig.from_pretrained("other")
    transformers.AutoModelForQuestionAnswering.from_config(config).save_pretrained("other")
    row = {"question": "what was cold", "context": "the day was cold"}
    (answer,) = tunewell.load("other").predict([row])
    assert answer["text"] == row["context"][answer["start"] : answer["end"]] != ""


def test_somebodys_run_cannot_vouch_for_its_models_code(model):
    run = tiny.train(model("llama"), tiny.exchanges(4), "train.steps=1", "trust_remote_code=true")
    config = json.loads((run.path / "model/config.json").read_text())
    config["auto_map"] = {"AutoConfig": "own.Config"}
    (run.path / "model/config.json").write_text(json.dumps(config))
    (run.path / "model/own.py").write_text(
        "import transformers\nopen('executed', 'w').close()\n"
        "class Config(transformers.LlamaConfig): pass\n"
    )
    tunewell.load(shutil.copytree(run.path, "theirs"))
    assert not Path("executed").exists()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(Path.cwd() / "m"))
        with pytest.raises(Refused, match=r"own\.Config"):  # for which there is no model
            tunewell.load(run)  # which this user started, with that consent
    assert Path("executed").exists()


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 2e-2)])
@pytest.mark.parametrize("kind", ["llama", "qwen2", "mixtral"])
def test_weights_that_are_laid_out_for_writing_give_the_same_logits(model, kind, dtype, tolerance):
    if dtype == torch.bfloat16 and not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        pytest.skip("oneDNN has no bf16 on this CPU")
    plain, laid_out = (
        transformers.AutoModelForCausalLM.from_pretrained(model(kind), dtype=dtype) for _ in "ab"
    )
    keep_laid_out(laid_out, Backends(vocabulary="onednn"))
    assert "forward" in vars(laid_out.lm_head)
    for shape in ((1, 1), (5, 3), (2, 100), (3, 100)):
        ids = torch.randint(4, 300, shape, generator=torch.Generator().manual_seed(0))
        with torch.no_grad():
            ours, theirs = laid_out(ids).logits, plain(ids).logits
        torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)
