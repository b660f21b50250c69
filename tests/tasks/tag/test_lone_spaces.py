"""A word whose first token is a lone space is read where the tagger has learned it."""

import pytest

import tiny
import tunewell

WORDS = ["day", "Zoe", "was", "Qi", "a"]
AS_LIST = {"tokens": WORDS, "tags": ["O", "B-WHO", "O", "B-WHAT", "O"]}
AS_TEXT = {"text": " ".join(WORDS), "spans": [[4, 7, "WHO"], [12, 14, "WHAT"]]}


@pytest.mark.parametrize("lora", ["null", "{}"])
@pytest.mark.parametrize("row", [AS_LIST, AS_TEXT], ids=["list", "text"])
def test_word_lists_and_texts_get_the_same_entities(model, row, lora):
    assert tiny.tokenizer().tokenize(" Zoe")[0] == "Ġ"
    keys = "train={steps: 30, learning_rate: 0.01, dropout: 0}", f"lora={lora}"
    run = tiny.train(model("bert"), [row], *keys)
    (of_list,) = tunewell.predict(run, [{"tokens": WORDS}])
    (of_text,) = tunewell.predict(run, [{"text": AS_TEXT["text"]}])
    assert of_text["entities"] == of_list["entities"]
    assert [entity["text"] for entity in of_text["entities"]] == ["Zoe", "Qi"]
