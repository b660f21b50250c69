import json
import math
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import tiny
import tunewell
from tunewell.models.batch import Batch

CALM = {"initializer_range": 0.05}
FACTS = [
    {"prompt": "cold:", "completion": " snow and ice"},
    {"prompt": "the very hot day was:", "completion": " sun"},
]
HEADERS = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
CHAT = [
    {"role": "user", "content": "the day"},
    {"role": "assistant", "content": "was hot"},
    {"role": "user", "content": "and then"},
    {"role": "assistant", "content": "more rain"},
]


def chat_model(model, **options):
    return model("llama", template=HEADERS, specials=("<|turn|>", "<|end|>"), bos=True, **options)


def described(ready):
    return [ready.task.describe(example) for example in tiny.examples(ready)]


@pytest.mark.parametrize("kind", ["llama", "t5"])
def test_it_learns_to_answer_and_to_stop(model, kind):
    run = tiny.train(
        model(kind, config=CALM), FACTS, "train={steps: 80, learning_rate: 1e-2, dropout: 0}"
    )
    answers = tunewell.predict(run, [{"prompt": row["prompt"]} for row in FACTS])
    assert answers == [{"text": "snow and ice"}, {"text": "sun"}]


def test_an_adapter_answers_and_stops_in_plain_peft_and_transformers(model):
    base = chat_model(model, config={"initializer_range": 0.3})
    run = tiny.train(
        base, [{"messages": CHAT[:2]}], "lora={}", "train={steps: 60, learning_rate: 1e-2}"
    )
    folder = run.path / "model"
    tokenizer, stops = (
        AutoTokenizer.from_pretrained(folder),
        GenerationConfig.from_pretrained(folder),
    )
    asked = tokenizer.apply_chat_template(CHAT[:1], add_generation_prompt=True, return_tensors="pt")
    for auto in (peft.AutoPeftModelForCausalLM, AutoModelForCausalLM):
        ids = auto.from_pretrained(folder).generate(
            **asked, max_new_tokens=20, eos_token_id=stops.eos_token_id
        )
        assert tokenizer.decode(ids[0, asked["input_ids"].shape[1] :]) == "was hot<|end|>"
    assert tunewell.predict(run, [{"messages": CHAT[:2]}]) == [{"text": "was hot"}]


def test_the_end_token_is_supervised_though_it_is_also_the_pad_token(model):
    ready = tiny.prepared(model("llama"), FACTS)
    assert ready.spec.tokenizer.pad_token_id == ready.spec.tokenizer.eos_token_id == 3
    batch = Batch(tiny.examples(ready))
    labels = batch.padded(batch.tokens.where(batch.field("loss_mask").bool(), -100), -100)
    assert (labels == 3).sum(1).tolist() == [1, 1]
    assert [labels[row, length - 1] for row, length in enumerate(batch.lengths)] == [3, 3]
    assert len(set(batch.lengths)) == 2


@pytest.mark.parametrize("completion", ["Oslo", "Oslo</s>"])
def test_an_answer_ends_in_exactly_one_stop_token_which_the_saved_model_lists(model, completion):
    rows = [{"prompt": "the day\n", "completion": completion}]
    assert described(tiny.prepared(model("llama"), rows))[0]["supervised"] == "Oslo</s>"
    run = tiny.train(model("llama", config={"eos_token_id": 0}), rows, "train.steps=1")
    assert 3 in GenerationConfig.from_pretrained(run.path / "model").eos_token_id


@pytest.mark.parametrize(
    "template", ["auto", "llama2", "alpaca", "chatml", "instruction-answer", "plain"]
)
def test_there_is_one_bos_in_training_and_in_prediction(model, template):
    ready = tiny.prepared(chat_model(model), FACTS, f"data.template={template}")
    trained, asked = tiny.examples(ready)[0], ready.task.renderer.prompt_ids({"prompt": ["cold:"]})
    assert trained.tokens.tolist().count(2) == asked.count(2) == asked.index(2) + 1 == 1
    assert trained.tokens[: len(asked)].tolist() == asked


@pytest.mark.parametrize("text", ["the day", "<s>the day</s>"])
def test_plain_text_is_learned_whole_between_one_bos_and_one_eos(model, text):
    (example,) = described(tiny.prepared(chat_model(model), [{"text": text}]))
    assert (example["text"], example["supervised"]) == ("<s>the day</s>", "the day</s>")


def test_a_row_whose_answer_is_cut_away_is_dropped_and_counted(model):
    long = {"prompt": " ".join(["hot"] * 40), "completion": " sun"}
    cut = {"prompt": "hot", "completion": " sun" * 40}
    run = tiny.train(model("llama"), [FACTS[0], long, cut], "data.max_length=32", "train.steps=1")
    counts = [run.summary[f"rows/{kind}"] for kind in ("train", "skipped", "truncated")]
    assert counts == [2, 1, 1]
    assert json.loads((run.path / "skipped.jsonl").read_text())["line"] == 2
    with pytest.raises(tunewell.Refused, match=r"no usable row.*line 1, the prompt alone fills"):
        tiny.prepared(model("llama"), [long], "data.max_length=32")


@pytest.mark.parametrize(
    ("loss_on", "expected"),
    [
        ("response", "was hot<|end|>more rain<|end|>"),
        ("last", "more rain<|end|>"),
        ("all", "".join(f"<|turn|>{m['role']}\n{m['content']}<|end|>\n" for m in CHAT)),
    ],
)
def test_loss_on_selects_the_replies_and_their_end_tokens(model, loss_on, expected):
    ready = tiny.prepared(chat_model(model), [{"messages": CHAT}], f"data.loss_on={loss_on}")
    assert described(ready)[0]["supervised"] == expected


def test_a_token_that_spans_the_boundary_is_supervised(model):
    ready = tiny.prepared(model("llama"), [{"prompt": "Colour: ", "completion": "teal"}])
    assert len(ready.spec.tokenizer(" teal")["input_ids"]) == 1
    assert described(ready)[0]["supervised"] == " teal</s>"
    example = tiny.examples(ready)[0]
    assert (
        ready.task.renderer.prompt_ids({"prompt": ["Colour: "]})
        == example.tokens[example.fields["loss_mask"] == 0].tolist()
    )


@pytest.mark.parametrize("lora", [(), ("lora={}",)], ids=["full", "lora"])
def test_the_saved_tokenizer_gives_the_training_ids(model, lora):
    Path("own.jinja").write_text(
        "{% for m in messages %}{{ m.role | upper if loud else m.role }}: {{ m.content }}\n{% endfor %}\n"
    )
    settings = ("data.template=own.jinja", "data.template_args.loud=true", *lora)
    ready = tiny.prepared(chat_model(model), [{"messages": CHAT}], *settings)
    assert described(ready)[0]["text"].startswith("USER: the day\nASSISTANT: was hot\n")
    run = tiny.train(chat_model(model), [{"messages": CHAT}], *settings, "train.steps=1")
    saved = AutoTokenizer.from_pretrained(run.path / "model")
    assert saved.apply_chat_template(CHAT)["input_ids"] == tiny.examples(ready)[0].tokens.tolist()


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize("lora", [(), ("lora={}",)], ids=["full", "lora"])
def test_an_added_token_gets_a_row_that_trains_and_survives_reloading(model, lora, tied):
    base, rows = (
        model("llama", config={"tie_word_embeddings": tied}),
        [{"prompt": "a <tool>", "completion": " sun<tool>"}],
    )
    settings = ("data.added_tokens=<tool>", f"data.test={tiny.write('test.jsonl', rows)}", *lora)
    auto = peft.AutoPeftModelForCausalLM if lora else AutoModelForCausalLM
    full = len(tiny.tokenizer())

    def reloaded(rate):
        run = tiny.train(base, rows, *settings, "train.steps=4", f"train.learning_rate={rate}")
        plain = auto.from_pretrained(run.path / "model")
        return run, plain.merge_and_unload() if lora else plain

    (_, before), (run, after) = reloaded(0), reloaded(1e-2)
    for table in ("get_input_embeddings", "get_output_embeddings"):
        old, new = (getattr(m, table)().weight for m in (before, after))
        assert len(new) == full + 1
        assert not torch.equal(old[full], new[full])
    ids = AutoTokenizer.from_pretrained(run.path / "model")(
        "a <tool> sun<tool></s>", return_tensors="pt"
    )["input_ids"]
    assert ids[0].tolist().count(full) == 2
    labels = ids.where(torch.arange(ids.shape[1]) >= ids.shape[1] - 3, -100)
    assert run.summary["test/loss"] == pytest.approx(
        after(ids, labels=labels).loss.item(), rel=1e-5
    )
    assert tunewell.eval(run, rows)["loss"] == pytest.approx(run.summary["test/loss"], rel=1e-5)


def test_a_generation_config_that_transformers_would_not_save_costs_no_run(model):
    base = shutil.copytree(model("llama"), "base")
    Path(base, "generation_config.json").write_text('{"temperature": 0.6, "eos_token_id": 7}')
    run = tiny.train(base, FACTS, "train.steps=1")
    saved = AutoModelForCausalLM.from_pretrained(run.path / "model").generation_config
    assert (saved.temperature, saved.eos_token_id) == (0.6, [3, 7])


@pytest.mark.parametrize("target", ["lm_head", "embed_tokens"])
def test_an_adapter_on_a_tied_table_is_refused(model, target):
    with pytest.raises(tunewell.Refused, match="shares its weights"):
        tiny.prepared(model("gemma"), FACTS, f"lora.targets={target}")


@pytest.mark.parametrize("kind", ["gemma3", "mixtral", "mamba", "bloom"])
def test_other_kinds_of_model_have_the_plain_models_loss(model, kind):
    plain = AutoModelForCausalLM.from_pretrained(model(kind))
    ids = AutoTokenizer.from_pretrained(model(kind))("the hot day</s>", return_tensors="pt")[
        "input_ids"
    ]
    with_router = {"output_router_logits": True} if kind == "mixtral" else {}
    expected = plain(ids, labels=ids, **with_router).loss.item()
    run = tiny.train(model(kind), [{"text": "the hot day"}], "train.steps=2", "lora={}")
    assert tiny.steps(run)[0] == pytest.approx(expected, rel=1e-5)


def test_a_larger_table_never_shrinks(model):
    base = model("llama", config={"vocab_size": 512})
    run = tiny.train(base, FACTS, "data.added_tokens=<tool>", "train.steps=1")
    assert len(tiny.weights(run)["model.embed_tokens.weight"]) == 512


def test_losses_are_means_over_tokens_not_over_micro_batches(model):
    rows = [
        {"prompt": "hot", "completion": " sun"},
        {"prompt": "the day", "completion": " was very cold" * 5},
    ]
    plain, tokenizer = AutoModelForCausalLM.from_pretrained(model("llama")), tiny.tokenizer()
    losses = []
    for row in rows:
        ids = torch.tensor(tokenizer(row["prompt"] + row["completion"] + "</s>")["input_ids"])
        start = len(tokenizer(row["prompt"])["input_ids"])
        scores = plain(ids[None]).logits[0, start - 1 : -1]
        losses.append(torch.nn.functional.cross_entropy(scores, ids[start:], reduction="none"))
    expected = torch.cat(losses).mean()
    assert abs(sum(loss.mean() for loss in losses) / 2 - expected) > 0.01
    expected.backward()
    norm = torch.cat([p.grad.flatten() for p in plain.parameters()]).norm()

    run = tiny.train(
        model("llama"), rows, "compute.micro_batch_tokens=1", "train={steps: 1, learning_rate: 0}",
        f"data.eval={tiny.write('eval.jsonl', rows)}",
    )  # fmt: skip
    assert tiny.steps(run) == [pytest.approx(expected.item(), rel=1e-5)]
    assert tiny.steps(run, "grad_norm") == [pytest.approx(norm.item(), rel=1e-5)]
    assert run.summary["eval/loss"] == pytest.approx(expected.item(), rel=1e-5)
    assert run.summary["eval/perplexity"] == pytest.approx(math.exp(expected.item()), rel=1e-4)


def test_a_short_last_step_is_a_step_of_full_weight(model):
    settings = (
        "train={batch_size: 4, epochs: 1, learning_rate: 0}",
        "compute.micro_batch_tokens=1",
    )
    run = tiny.train(model("llama"), FACTS[:1] * 5, *settings)
    assert tiny.steps(run, "examples") == [4, 1]
    for key in ("loss", "grad_norm"):
        assert tiny.steps(run, key)[1] == pytest.approx(tiny.steps(run, key)[0], rel=1e-5)


def test_an_encoder_decoders_loss_is_the_plain_models(model):
    plain = transformers.AutoModelForSeq2SeqLM.from_pretrained(model("t5"))
    tokenizer = AutoTokenizer.from_pretrained(model("t5"))
    batch = tokenizer(
        [row["prompt"] for row in FACTS], text_target=[row["completion"] for row in FACTS],
        padding=True, return_tensors="pt",
    )  # fmt: skip
    batch["labels"][batch["labels"] == tokenizer.pad_token_id] = -100
    scores = tunewell.eval(model("t5"), FACTS, "compute.precision=fp32")
    assert scores["loss"] == pytest.approx(plain(**batch).loss.item(), rel=1e-5)


def test_answers_do_not_depend_on_the_other_prompts_and_stay_within_the_model(model):
    prompts = [{"prompt": p} for p in ("hot", "the day was very", " ".join(["ice"] * 250), "sun")]

    def answers(rows):
        return tunewell.predict(model("gpt2"), rows, "compute.precision=fp32", max_new_tokens=12)

    assert answers(prompts) == [answers([row])[0] for row in prompts]
    with pytest.raises(tunewell.Refused, match="row 1: the prompt's 300 tokens"):
        answers([{"prompt": " ".join(["ice"] * 300)}])
