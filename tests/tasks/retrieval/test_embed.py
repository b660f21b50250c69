import json
import math
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import torch
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import losses, modules
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator
from sklearn.metrics import ndcg_score

import tiny
import tunewell
from tunewell.metrics import standard

CALM = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
PROMPTS = {"query": "hot: ", "document": "cold day: "}


def embedder(base, pooling="cls", *, include_prompt=True, prompts=None, name="base"):
    torch.manual_seed(0)
    pool = modules.Pooling(32, pooling, include_prompt=include_prompt)
    stages = [modules.Dense(pool.get_embedding_dimension(), 12), modules.Normalize()]
    parts = [modules.Transformer(base, max_seq_length=40), pool, *stages]
    SentenceTransformer(modules=parts, prompts=prompts).save(name, create_model_card=False)
    return str(Path(name).absolute())


def their_gradient(folder, rows, loss, labels=None):
    model = SentenceTransformer(str(folder)).eval()
    columns = [[row[key] for row in rows] for key in rows[0] if key != "score"]
    value = loss(model)([model.preprocess(texts) for texts in columns], labels)
    value.backward()
    found = {k: v for k, v in tiny.gradients_of(model[0].model).items() if "pooler" not in k}
    for index, stage in enumerate(list(model)[2:]):
        found |= {
            f"sentence_head.stages.{index}.{k}": v for k, v in tiny.gradients_of(stage).items()
        }
    return value.item(), found


@pytest.mark.parametrize(
    ("kind", "dense", "negatives", "tokens"),
    [("bert", False, 0, 1), ("bert", True, 0, 60), ("bert", True, 2, "auto"),
     ("mpnet", False, 1, 60), ("llama", False, 0, 60)],
)  # fmt: skip
def test_a_step_of_32_equals_multiple_negatives_ranking_loss(model, kind, dense, negatives, tokens):
    folder = model(kind, config=CALM)
    folder = embedder(folder) if dense else folder
    rows = tiny.pairs(32, negatives=negatives)
    run, ours = tiny.gradient(folder, rows, f"compute.micro_batch_tokens={tokens}")
    source = run.path / "model" if kind == "llama" else folder  # whose base has no pad token
    loss, theirs = their_gradient(source, rows, losses.MultipleNegativesRankingLoss)
    assert run.summary["fast_path"] is True
    assert tiny.steps(run) == pytest.approx([loss], rel=1e-5)
    assert tiny.relative_error(ours, theirs) < 1e-5


def test_scored_pairs_equal_cosent_and_are_judged_by_spearman(model):
    folder = model("bert", config=CALM)
    rows = [row | {"score": index % 6 * 0.9} for index, row in enumerate(tiny.pairs(12))]
    run, ours = tiny.gradient(folder, rows, "compute.micro_batch_tokens=40")
    scores = torch.tensor([row["score"] for row in rows])
    loss, theirs = their_gradient(folder, rows, losses.CoSENTLoss, scores)
    assert tiny.steps(run) == pytest.approx([loss], rel=1e-5)
    assert tiny.relative_error(ours, theirs) < 1e-5

    plain = SentenceTransformer(folder)
    sides = (plain.encode([row[key] for row in rows]) for key in ("anchor", "positive"))
    expected = scipy.stats.spearmanr(plain.similarity_pairwise(*sides), scores).statistic
    assert tunewell.eval(run, rows)["spearman"] == pytest.approx(expected)


def test_the_replay_has_the_first_passes_dropout(model):
    rows = tiny.pairs(12)
    (_, kept), (_, replayed) = (
        tiny.gradient(model("bert"), rows, "train.dropout=0.2", f"compute.micro_batch_tokens={n}")
        for n in ("auto", 1)
    )
    assert tiny.relative_error(replayed, kept) < 1e-5


@pytest.mark.parametrize(
    "rows",
    [[("hot sun", "a day"), ("cold", "a day")], [("hot sun", "a day"), ("hot sun", "very mild")],
     [("hot sun", "a day"), ("a day", "hot sun")]],
    ids=["passage", "query", "mirrored"],
)  # fmt: skip
def test_a_repeated_text_is_no_negative(model, rows):
    rows = [{"anchor": anchor, "positive": positive} for anchor, positive in rows]
    with pytest.raises(tunewell.Refused, match="No query has a negative"):
        tiny.train(model("bert"), rows)
    ready = tiny.prepared(model("bert"), rows + tiny.pairs(2))
    vectors = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))
    # Each anchor is left with its own positive alone.
    assert ready.task.coupled_loss(vectors, tiny.examples(ready)[:2]) == 0


def test_a_step_of_one_without_negatives_is_refused(model):
    for size in ("batch_size=1", "batch_tokens=2"):
        with pytest.raises(tunewell.Refused, match="nothing to be compared with"):
            tiny.train(model("bert"), tiny.pairs(4), f"train.{size}")
    triplets = tiny.pairs(4, negatives=1)
    assert tiny.steps(tiny.train(model("bert"), triplets, "train={batch_size: 1, steps: 1}"))[0] > 0


@pytest.mark.parametrize(
    ("pooling", "include_prompt", "lora"),
    [("cls", True, False), ("cls", True, True), ("mean", False, False),
     (("max", "weightedmean", "lasttoken", "mean_sqrt_len_tokens", "cls"), False, False)],
)  # fmt: skip
def test_pooling_dense_layers_and_prompts_train_and_reload(model, pooling, include_prompt, lora):
    base = embedder(model("bert"), pooling, include_prompt=include_prompt, prompts=PROMPTS)
    run = tiny.train(
        base, tiny.pairs(8), "train={steps: 3, learning_rate: 0.01}", *["lora={}"] * lora
    )
    texts = [row["positive"] for row in tiny.pairs(5, seed=1)] + ["sun " * 60]
    for folder in [run.path, *([tunewell.merge(run).path] if lora else [])]:
        tuned = SentenceTransformer(str(folder / "model"))
        for side, encode in (("query", tuned.encode_query), ("passage", tuned.encode_document)):
            ours = tunewell.predict(folder, [{"text": text} for text in texts], side=side)
            np.testing.assert_allclose([row["embedding"] for row in ours], encode(texts), atol=1e-5)
    untuned = SentenceTransformer(base)
    assert tuned[1].get_config_dict() == untuned[1].get_config_dict()
    assert not torch.equal(tuned[2].linear.weight, untuned[2].linear.weight)
    assert np.linalg.norm(tuned.encode(texts), axis=1) == pytest.approx(1, abs=1e-5)


def test_prefixes_are_trained_with_saved_and_asked_for(model, capsys):
    prefixes = ("data.query_prefix='query: '", "data.passage_prefix='passage: '")
    rows = tiny.pairs(4)
    text = tunewell.plan(*prefixes, model=model("bert"), data={"train": rows})["example"]["text"]
    assert text == f"<s>query: {rows[0]['anchor']}</s>\n<s>passage: {rows[0]['positive']}</s>"
    run = tiny.train(model("bert"), rows, "train.steps=1", *prefixes)
    tuned = SentenceTransformer(str(run.path / "model"))
    with pytest.raises(tunewell.Refused, match="--side query or --side passage"):
        tunewell.predict(run, [{"text": "hot"}])
    (found,) = tunewell.predict(run, [{"positive": "hot"}])
    assert "as the passage side" in capsys.readouterr().err
    np.testing.assert_allclose(found["embedding"], tuned.encode("passage: hot"), atol=1e-5)
    np.testing.assert_allclose(found["embedding"], tuned.encode_document("hot"), atol=1e-5)


def test_retrieval_scores_before_and_after_equal_sentence_transformers(model):
    rows = tiny.pairs(20, seed=1)
    rows[1]["anchor"], rows[3]["positive"] = rows[0]["anchor"], rows[2]["positive"]
    further = [{"id": n, "text": row["positive"]} for n, row in enumerate(tiny.pairs(30, seed=2))]
    files = (
        f"data.eval={tiny.write('eval.jsonl', rows)}",
        f"data.corpus={tiny.write('c.jsonl', further)}",
    )
    run = tiny.train(model("bert"), tiny.pairs(16), "train={steps: 4, learning_rate: 0.01}", *files)

    queries = {row["anchor"]: row["anchor"] for row in rows}
    corpus = {t: t for t in [row["positive"] for row in rows] + [row["text"] for row in further]}
    relevant = {q: {row["positive"] for row in rows if row["anchor"] == q} for q in queries}
    evaluator = InformationRetrievalEvaluator(queries, corpus, relevant)
    for prefix, folder in (("before/", model("bert")), ("", str(run.path / "model"))):
        theirs = evaluator(SentenceTransformer(folder))
        for name in ("ndcg@10", "mrr@10", "recall@10"):
            assert run.summary[f"{prefix}eval/{name}"] == pytest.approx(theirs[f"cosine_{name}"])
    assert tunewell.eval(run, "eval.jsonl", files[1])["ndcg@10"] == run.summary["eval/ndcg@10"]
    assert run.metrics[0]["step"] == 0


@given(st.integers(0, 2**32), st.integers(2, 40))
def test_ndcg_equals_scikit_learns(seed, count):
    rng = np.random.default_rng(seed)
    queries, passages = rng.normal(size=(5, 8)), rng.normal(size=(count, 8))
    wanted = rng.random((5, count)) < 0.3
    wanted[:, 0] = True
    relevant = [set(np.flatnonzero(row).tolist()) for row in wanted]
    ours = standard.retrieval(
        standard.search(queries, passages, [set()] * 5), relevant, np.arange(5)
    )["ndcg@10"].score()
    assert math.isclose(ours, ndcg_score(wanted, queries @ passages.T, k=10), abs_tol=1e-9)


def test_the_holdout_keeps_rows_that_share_a_text_together(model):
    rows = [row | {"positive": f"passage {n // 4}"} for n, row in enumerate(tiny.pairs(40))]
    splits = tiny.prepared(model("bert"), rows, "data.holdout=8").splits
    train, held_out = (set(splits[name].hashes_of_segment(1)) for name in ("train", "eval"))
    assert len(held_out) == 2 and not train & held_out


def test_a_module_that_can_not_be_kept_is_refused(model):
    base = embedder(model("bert"))
    config = Path(base, "2_Dense/config.json")
    config.write_text(
        json.dumps(json.loads(config.read_text()) | {"activation_function": "os.abort"})
    )
    with pytest.raises(tunewell.Refused, match="can't keep the Dense"):
        tiny.train(base, tiny.pairs(4))
