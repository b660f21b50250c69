import random

import pytest
import torch
import torch.nn.functional as F
from safetensors.numpy import load_file
from sentence_transformers import CrossEncoder

import contract
import tiny
import tunewell
from interruptions import stop_after
from tunewell.tasks.retrieval.bm25 import bm25

STILL = "train={steps: 1, learning_rate: 0, dropout: 0, batch_size: 99}"


def distinct_pairs(count):
    rng = random.Random(0)
    letters = ["".join(rng.choices("abcdefghij", k=5)) for _ in range(9 * count)]
    passages = [" ".join(letters[n::count]) for n in range(count)]
    return [{"query": f"{text[:11]} {n}", "positive": text} for n, text in enumerate(passages)]


def mined(run):
    return load_file(run.path / "negatives.safetensors")["negatives"].tolist()


def test_an_embedder_mines_its_nearest_passages_but_no_near_copy_and_trains_on_them(model):
    rows = distinct_pairs(7)
    rows.append({"query": "again", "positive": rows[0]["positive"].upper() + "!"})
    run = tiny.train(model("bert"), rows, STILL, "data.mine_negatives=2")
    plain, tokenizer = contract.plain(contract.CASES["embed"], run)
    queries, passages = (
        F.normalize(torch.stack([contract.vector(plain, tokenizer, row[key]) for row in rows]))
        for key in ("query", "positive")
    )
    cosines = queries @ passages.T
    allowed = cosines.detach().clone().fill_diagonal_(-9)
    allowed[0, 7] = allowed[7, 0] = -9
    assert mined(run) == allowed.topk(2).indices.tolist()

    candidates = torch.tensor([[own, *others] for own, others in enumerate(mined(run))]).flatten()
    is_own_again = (candidates == torch.arange(8)[:, None]) & (torch.arange(24) % 3 > 0)
    logits = (20 * cosines[:, candidates]).masked_fill(is_own_again, -torch.inf)
    assert tiny.steps(run) == pytest.approx(
        [F.cross_entropy(logits, 3 * torch.arange(8)).item()], rel=1e-4
    )


def test_a_reranker_learns_from_a_query_with_its_positive_and_negatives(model):
    rows = tiny.pairs(5, negatives=2)
    keys = "task=classify", "train.dropout=0", "compute.micro_batch_tokens=48"
    run, gradient = tiny.gradient(model("bert"), rows, *keys)
    plain, tokenizer = contract.plain(contract.CASES["classify"], run)
    pairs = [(row["anchor"], text) for row in rows for text in list(row.values())[1:]]
    scores = torch.cat([plain(**tokenizer(*pair, return_tensors="pt")).logits for pair in pairs])
    loss = F.cross_entropy(scores.view(5, 3), torch.zeros(5, dtype=torch.long))
    loss.backward()
    assert tiny.steps(run) == pytest.approx([loss.item()], rel=1e-5)
    assert tiny.relative_error(gradient, tiny.gradients_of(plain)) < 1e-4

    ranks = (scores.view(5, 3) >= scores.view(5, 3)[:, :1]).sum(1)
    result = tunewell.eval(run, rows)
    assert result["mrr@10"] == pytest.approx((1 / ranks).mean().item())
    assert result["loss"] == pytest.approx(loss.item(), rel=1e-5)
    theirs = CrossEncoder(str(run.path / "model")).predict(pairs[::3])
    assert [row["value"] for row in tunewell.predict(run, rows)] == pytest.approx(theirs, abs=1e-5)


def test_a_reranker_mines_by_its_own_scores_and_keeps_them_when_resumed(model):
    base, rows = model("bert", head=["score"]), distinct_pairs(10)
    with pytest.raises(tunewell.Refused, match=r"Set data\.mine_negatives=3"):
        tiny.prepared(base, rows, "task=classify")
    keys = "task=classify", "data.mine_negatives=3"
    run = tiny.train(base, rows, *keys, STILL)
    scorer = CrossEncoder(base)
    scores = torch.tensor(scorer.predict([(a["query"], b["positive"]) for a in rows for b in rows]))
    assert mined(run) == scores.view(10, 10).fill_diagonal_(-9).topk(3).indices.tolist()

    job = base, rows, *keys, "train={steps: 3, batch_size: 3}", "data.holdout=3"
    unbroken = tiny.train(*job)
    with pytest.raises(tunewell.Interrupted):
        tiny.train(*job, "name=stopped", train={"callbacks": [stop_after(1)]})
    assert tiny.steps(tunewell.resume("stopped")) == tiny.steps(unbroken)
    assert "BM25" in unbroken.summary["verdict/baseline_method"]


def test_bm25_weighs_rare_tokens_and_short_passages_more():
    (scores,) = bm25([[1, 2]], [[1, 9], [2, 9], [2, 9, 9, 9], [9, 9]])
    assert scores[0] > scores[1] > scores[2] > scores[3] == 0


def test_mining_is_refused_where_it_has_no_use(model):
    with pytest.raises(tunewell.Refused, match=r"data\.mine_negatives would have no effect"):
        tiny.prepared(model("bert"), tiny.labelled(6), "data.mine_negatives=2")
