"""Training speed of further architectures, beside the tuned peer."""

import argparse
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import transformers

from contest import ours, precisions, theirs
from measure import Broke, header, row
from workloads import SMOLLM, Row, Workload, abstracts, instructions, intents


def brief(data: Path) -> list[Row]:
    """Prompts that leave room for their answer."""
    return [each for each in instructions(data) if len(each["prompt"]) < 600]


ROBERTA = "FacebookAI/roberta-base"
SHORT = Workload("classify", "", intents, 32, 10, 128, ("by-length",))
LONG = Workload("classify", "", abstracts, 8, 5, 256, ("by-length", "by-length micro=2"))
WRITING = Workload("sft", "", brief, 8, 6, 256, (
    "no-recompute micro=1", "no-recompute micro=2 by-length",
))  # fmt: skip
_DECODER = {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 8,
            "num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 128,
            "tie_word_embeddings": True}  # fmt: skip
_DEBERTA = {"relative_attention": True, "pos_att_type": ["c2p", "p2c"],
            "position_biased_input": False, "type_vocab_size": 0}  # fmt: skip
# A Hub id; or a kind, a tokenizer and a configuration, for random weights.
CASES: dict[str, tuple[Workload, Any]] = {
    "BERT-base": (SHORT, "google-bert/bert-base-cased"),
    "RoBERTa-base": (SHORT, ROBERTA),
    "DeBERTa-base": (SHORT, ("deberta", ROBERTA, _DEBERTA)),
    "DeBERTa-base, long": (LONG, ("deberta", ROBERTA, _DEBERTA)),
    "GPT-2": (WRITING, "openai-community/gpt2"),
    "Gemma 2": (WRITING, ("gemma2", SMOLLM, _DECODER)),
    "Qwen 3": (WRITING, ("qwen3", SMOLLM, _DECODER)),
}


def made(folder: str, kind: str, words: str, settings: dict[str, Any]) -> str:
    tokenizer = transformers.AutoTokenizer.from_pretrained(words)
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), **settings)
    auto = transformers.AutoModel if kind == "deberta" else transformers.AutoModelForCausalLM
    auto.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data sets")
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))
    asked = parser.parse_args()
    header("model", "the peer's tuning", "examples/s: tunewell", "peer", "ratio", "GiB: ratio")
    for name in asked.only:
        with tempfile.TemporaryDirectory() as scratch:
            work, model = CASES[name]
            work = replace(work, model=model if isinstance(model, str) else made(scratch, *model))
            own, found = ours(work, asked.data), {}
            for tuning in work.tunings:
                for words in (f"{precision} {tuning}" for precision in precisions()):
                    with suppress(Broke):  # plain DeBERTa fails in bf16
                        found[words] = theirs(work, asked.data, words)
                        break
        tuning, best = max(found.items(), key=lambda item: item[1].speed)
        figures = own.speed, best.speed, own.speed / best.speed, own.gib / best.gib
        row(name, tuning, *(f"{figure:.2f}" for figure in figures))


if __name__ == "__main__":
    main()
