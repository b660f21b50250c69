"""The streamed pieces of a completion join to its whole text."""

import json
import random

import pytest

import published
import tiny
from tunewell.generation.streamer import TextStreamer

CALL = json.dumps({"name": "sun", "arguments": {"day": "é"}}, ensure_ascii=False)
# The tiny tokenizer spells most of these byte by byte, so that a cut may fall within a character.
FRAGMENTS = ["the", " day", " hot", " ", "  ", "\n", "\n\n", ".", "é", "雪", "🌞", "<", "{", "END", "EN"]  # fmt: skip
FRAMES = ["{0}{1}", "<think>\n{0}\n</think>\n\n{1}", "{0}<tool_call>\n{call}\n</tool_call>"]


@pytest.fixture(scope="module")
def renderers(model, tmp_path_factory):
    """One whose template has reasoning and tool calls, and an encoder-decoder's plain one."""
    folders = {"qwen3": published.language_model(model, "qwen3"), "t5": model("t5")}
    rows = [{"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}]
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("streamer"))
        return {name: tiny.prepared(each, rows).task.renderer for name, each in folders.items()}


def random_text(rng, most):
    return "".join(rng.choices(FRAGMENTS, k=rng.randint(0, most)))


@pytest.mark.parametrize("kind", ["qwen3", "t5"])
def test_the_pieces_join_to_the_whole_response_up_to_any_stop_string(renderers, kind):
    renderer = renderers[kind]
    for seed in range(200):
        rng = random.Random(seed)
        text = rng.choice(FRAMES).format(random_text(rng, 6), random_text(rng, 9), call=CALL)
        tokens = renderer.tokenizer.encode(text, add_special_tokens=False)
        if rng.random() < 0.5:
            tokens = tokens[: rng.randint(0, len(tokens))]
        stops = [random_text(rng, 2) for _ in range(rng.randint(0, 2))]

        streamer = TextStreamer(renderer, stops)
        pieces = list(streamer.pieces(tokens))

        whole = renderer.parse_response(streamer.tokens)["text"]
        starts = [whole.index(stop) for stop in stops if stop and stop in whole]
        assert "".join(pieces) == whole[: min(starts, default=None)], seed
        assert "".join(pieces) == streamer.response()["text"], seed
        assert streamer.tokens == tokens or streamer.met_stop_string, seed
        assert all(pieces), seed


def test_text_is_streamed_as_soon_as_it_is_final(renderers):
    renderer = renderers["qwen3"]
    streamer = TextStreamer(renderer, [" day!"])
    tokens = renderer.tokenizer.encode("the day 雪", add_special_tokens=False)
    pieces = [streamer.add(token) for token in tokens]
    assert pieces[0] == "the" and pieces[1] == ""  # " day" may yet become the stop string.
    assert pieces[-1].endswith("雪") and streamer.flush() == ""


def test_a_restarted_stream_repeats_nothing_and_refuses_to_differ(renderers):
    renderer = renderers["qwen3"]

    def tokens_of(text):
        return renderer.tokenizer.encode(text, add_special_tokens=False)

    streamer = TextStreamer(renderer)
    assert "".join(streamer.pieces(tokens_of("the day"))) == "the day"
    streamer.restart(keep_streamed=True)
    assert "".join(streamer.pieces(tokens_of("the day hot"))) == " hot"
    streamer.restart(keep_streamed=True)
    with pytest.raises(RuntimeError, match="came out differently"):
        list(streamer.pieces(tokens_of("the sun")))
    streamer.restart(keep_streamed=False)
    assert "".join(streamer.pieces(tokens_of("the sun"))) == "the sun"
