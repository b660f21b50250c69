import pytest

from tunewell.data import english
from tunewell.data.rows import Chunk

# The first sentence of the Universal Declaration of Human Rights.
DECLARATION = {
    "de": "Alle Menschen sind frei und gleich an Würde und Rechten geboren.",
    "nl": "Alle mensen worden vrij en gelijk in waardigheid en rechten geboren.",
    "es": "Todos los seres humanos nacen libres e iguales en dignidad y derechos.",
    "id": "Semua orang dilahirkan merdeka dan mempunyai martabat dan hak-hak yang sama.",
    "ru": "Все люди рождаются свободными и равными в своем достоинстве и правах.",
    "zh": "人人生而自由,在尊严和权利上一律平等。",
    "ar": "يولد جميع الناس أحرارًا متساوين في الكرامة والحقوق.",
}
NOISY = ["lol ok", "@anna omg sooo good 😂 http://t.co/x1", "card arrival", "4711-0815", "thx!!"]


def chunk(cells):
    return Chunk("train.csv", "line", list(range(len(cells))), {"text": cells})


@pytest.mark.parametrize("language", DECLARATION)
def test_other_languages_and_scripts_are_foreign(language):
    assert english.foreign_share([DECLARATION[language]]) == 1


def test_short_noisy_english_and_no_text_at_all_are_not():
    assert english.foreign_share(NOISY) < 0.1
    assert english.foreign_share([]) == 0


def test_the_sample_reaches_the_end_of_a_file_that_is_sorted_by_language():
    chunks = [chunk(["first"] * 2000)] * 3 + [chunk(["last"] * 2000)]
    texts = english.sample_texts(chunks, ["text"])
    assert texts.count("last") / len(texts) == pytest.approx(0.25, abs=0.01)


def test_lists_of_words_and_conversations_are_read_without_their_system_prompts():
    turns = [{"role": "system", "content": "Be brief."}, {"from": "human", "value": "Hallo"}]
    cells = [["Guten", "Tag"], turns, None, 7]
    assert english.sample_texts([chunk(cells)], ["text"]) == ["Guten Tag", "Hallo"]
