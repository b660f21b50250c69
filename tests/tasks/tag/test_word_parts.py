"""Entities that begin or end within a word."""

import itertools
import json
import random
from pathlib import Path

import pytest
import seqeval.metrics
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import tiny
import tunewell
from tunewell.metrics import entities
from tunewell.tasks.tag import word_parts

LEARNS = "train={steps: 60, batch_size: 16, learning_rate: 0.01}"
PIECES = [
    "swim",
    "free",
    "##style",
    "Oslo",
    "##s",
    "2",
    "3",
    "4",
    "5x1",
    "##x",
    "##50",
    "##00",
    "##m",
]


@pytest.fixture
def wordpiece():
    folder = tiny.save(Path("wordpiece").absolute(), "bert", config={"initializer_range": 0.02})
    vocabulary = {piece: n for n, piece in enumerate(["?", "_", "<", ">", *PIECES])}
    backend = Tokenizer(models.WordPiece(vocabulary, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    backend.post_processor = processors.BertProcessing((">", 3), ("<", 2))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="_")
    tokenizer.save_pretrained(folder)
    return folder


def workout(repeats, distance):
    text = f"swim {repeats}{distance} freestyle Oslos"
    middle, end = 5 + len(repeats), 5 + len(repeats + distance)
    marked = [[5, middle, "repeats"], [middle, end, "distance"], [end + 1, end + 10, "stroke"]]
    return {"text": text, "spans": [*marked, [end + 11, end + 15, "city"]]}


WORKOUTS = list(itertools.starmap(workout, itertools.product(["2x", "3x", "4x"], ["50m", "5000m"])))


def spans_in(found):
    return [
        [each["start"], each["end"], each.get("label") or each["entity_group"]] for each in found
    ]


def test_parts_of_words_are_learned_scored_and_predicted(wordpiece):
    run = tiny.train(wordpiece, WORKOUTS * 3, LEARNS)
    results = tunewell.predict(run, [row["text"] for row in WORKOUTS])
    assert [spans_in(each["entities"]) for each in results] == [row["spans"] for row in WORKOUTS]
    assert tunewell.eval(run, WORKOUTS)["f1"] == 1
    # Where the truth has the whole word, the model's two parts of it are both wrong.
    whole = WORKOUTS[0] | {"spans": [[5, 10, "distance"], *WORKOUTS[0]["spans"][2:]]}
    scores = tunewell.eval(run, [whole])
    assert (scores["precision"], scores["recall"]) == pytest.approx((2 / 4, 2 / 3))

    pipeline = transformers.pipeline("token-classification", str(run.path / "model"), device="cpu")
    text, marked = WORKOUTS[0].values()
    assert spans_in(pipeline(text, aggregation_strategy="simple")) == marked
    assert marked[2] in spans_in(pipeline(text, aggregation_strategy="first"))
    card = (run.path / "model/README.md").read_text()
    assert 'aggregation_strategy="simple"' in card
    assert 'aggregation_strategy="first"' not in card

    # Training on whole words makes it a tagger of whole words again.
    whole_words = [row | {"spans": row["spans"][2:3]} for row in WORKOUTS]
    again = tiny.train(run.path / "model", whole_words, "name=again", "train.steps=1")
    assert "splits_words" not in json.loads((again.path / "model/config.json").read_text())
    results = tunewell.predict(again, [text])
    pipeline = transformers.pipeline(
        "token-classification", str(again.path / "model"), device="cpu"
    )
    expected = pipeline(text, aggregation_strategy="first")
    assert [spans_in(each["entities"]) for each in results] == [spans_in(expected)]


def test_a_rare_cut_is_widened_to_its_word(wordpiece, capsys):
    whole = {"text": "swim freestyle", "spans": [[5, 14, "stroke"]]}
    ready = tiny.prepared(wordpiece, [whole | {"spans": [[9, 14, "stroke"]]}, *[whole] * 30])
    assert not ready.task.targets.settings.get("splits_words", False)
    assert "within a word in only 1 place" in capsys.readouterr().err
    slip, other, *_ = tiny.examples(ready)
    assert ready.task._classes(slip).tolist() == ready.task._classes(other).tolist()
    assert ready.task._classes(slip).tolist() == [-100, 0, 1, -100, -100]


def test_a_token_across_a_boundary_goes_to_the_longer_entity(wordpiece):
    ready = tiny.prepared(wordpiece, [workout("5x", "100m")])
    shown = ready.task.describe(tiny.examples(ready)[0])["supervised"]
    assert [each.split("(")[1] for each in shown.split(", ")] == ["distance)", "stroke)", "city)"]
    warnings = "\n".join(ready.facts["warnings"])
    assert "moved to the token's edge: '100m'" in warnings
    assert "a part of its neighbour: '5x'" in warnings


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("seed", range(20))
def test_divided_words_score_as_their_characters_do_in_seqeval(seed):
    rng = random.Random(seed)
    words = ["a" * rng.randint(1, 4) for _ in range(30)]

    def tagging():
        tags, cuts, by_character = [], {}, []
        for number, word in enumerate(words):
            tags.append(rng.choice(["O", "B-x", "I-x", "B-y"]))
            by_character.append(tags[-1])
            for offset in range(1, len(word)):
                tag = by_character[-1].replace("B", "I")
                if rng.random() < 0.2:
                    tag = cuts.setdefault(number, {})[offset] = rng.choice(["O", "B-x", "B-y"])
                by_character.append(tag)
        return (tags, cuts), by_character

    (true, true_characters), (predicted, predicted_characters) = tagging(), tagging()
    scheme = entities.Scheme(["O"])
    parts, tags = word_parts.divide(words, [true, predicted], scheme)
    scores = entities.evaluate([entities.Sentence(0, parts, *tags)], scheme).scores
    assert "".join(parts) == "".join(words)
    for name in ("f1", "precision", "recall"):
        oracle = getattr(seqeval.metrics, f"{name}_score")
        assert scores[name] == pytest.approx(oracle([true_characters], [predicted_characters]))


def test_filling_gaps_reads_each_tag_a_few_times_at_most():
    class Counted(list):
        reads = 0

        def __getitem__(self, index):
            item = super().__getitem__(index)
            Counted.reads += len(item) if isinstance(index, slice) else 1
            return item

    tags = Counted(["B-x", *[None] * 500, "I-x", None, "O"])
    assert entities.Scheme(["O"]).fill_gaps(tags) == ["B-x", *["I-x"] * 501, "O", "O"]
    assert Counted.reads <= 3 * len(tags)
