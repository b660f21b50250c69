"""Language codes, for translation models whose tokenizer marks each text with one.

NLLB, mBART, mBART-50 and M2M100 read a code with the source, and begin the target with another.
Their tokenizers assume English for both unless told otherwise.
"""

from typing import Any

from tunewell.console import warn
from tunewell.data.languages import named_by
from tunewell.errors import Refused, listed, nearest, quoted
from tunewell.job.schema import Data
from tunewell.models.spec import ModelSpec


def has_language_codes(spec: ModelSpec) -> bool:
    """Return whether the model is a translator whose tokenizer marks texts with their language."""
    is_encoder_decoder = bool(spec.config.is_encoder_decoder)
    return is_encoder_decoder and hasattr(spec.tokenizer, "set_tgt_lang_special_tokens")


def set_languages(spec: ModelSpec, data: Data) -> None:
    """Set the job's languages on the tokenizer, which is saved with them."""
    if not has_language_codes(spec):
        return
    tokenizer = spec.tokenizer
    if data.source_language:
        _require_known(spec, "data.source_language", data.source_language)
        tokenizer.src_lang = data.source_language
    if data.target_language:
        _require_known(spec, "data.target_language", data.target_language)
        tokenizer.tgt_lang = data.target_language


def resolve_for_training(spec: ModelSpec, data: Data, *, is_new: bool) -> None:
    """Write both languages into the job, and refuse a new run if they are not known.

    A tokenizer that was saved with two different languages provides those that the job leaves
    out. One language for both sides is what these tokenizers fall back to, so it tells nothing.
    """
    if not has_language_codes(spec):
        return
    source, target = spec.saved_languages
    if source and target and source != target:
        data.source_language = data.source_language or source
        data.target_language = data.target_language or target
    if data.source_language and data.target_language:
        if is_new:
            _require_matching_columns(data)
        return
    if is_new:
        raise _languages_missing(spec, data)
    warn(
        f"This run began without languages, so it learns its targets as "
        f"{target or spec.tokenizer.src_lang}. If they are in another language, start a new run "
        "with data.source_language and data.target_language."
    )


def require_for_inference(spec: ModelSpec, data: Data) -> None:
    """Refuse a model with language codes if neither its files nor the job name its languages."""
    source, target = spec.saved_languages
    if not (data.source_language or source) or not (data.target_language or target):
        raise _languages_missing(spec, data)


def _require_matching_columns(data: Data) -> None:
    """Refuse language codes that contradict the names of the source and target columns."""
    columns = [*(data.columns.prompt or ()), *(data.columns.response or ())]
    of_columns = list(map(named_by, columns))
    of_codes = [named_by(code or "") for code in (data.source_language, data.target_language)]
    if len(columns) == 2 and all(of_columns + of_codes) and of_columns != of_codes:
        raise Refused(
            f"The columns go from {columns[0]} to {columns[1]}, but the language codes go from "
            f"{data.source_language} to {data.target_language}. Set data.source_language and "
            "data.target_language to the columns' languages, or correct data.columns."
        )


def _codes(tokenizer: Any) -> list[str]:
    """List the language codes as they are spelled for the tokenizer.

    NLLB's tokenizer has no table of them. They are its added tokens, so a job can add another.
    """
    tokens = getattr(tokenizer, "lang_code_to_id", None) or tokenizer.get_added_vocab()
    return [token.strip("_") for token in tokens if not token.startswith("<")]


def _require_known(spec: ModelSpec, key: str, code: str) -> None:
    """Refuse a language code that the tokenizer lacks, and suggest a similar one."""
    codes = _codes(spec.tokenizer)
    if code in codes:
        return
    alike = [each for each in codes if each.lower().startswith(code[:2].lower())]
    hint = nearest(code, codes) or (f" It has {listed(alike)}." if alike else "")
    raise Refused(
        f"{key}: {spec.source.name} has no language {quoted(code)}.{hint} "
        f"Spell it as the model does, as in {_example(codes, 'fr')}."
    )


def _languages_missing(spec: ModelSpec, data: Data) -> Refused:
    """Build the refusal that asks for both languages, with codes that this model knows."""
    codes = _codes(spec.tokenizer)
    source = data.source_language or _example(codes, "en")
    target = data.target_language or _example(codes, "fr")
    return Refused(
        f"{spec.source.name} marks each text with a language code, and must be told the language "
        "of the sources and of the targets. Set both as the model spells them, as in "
        f"data.source_language={source} data.target_language={target}."
    )


def _example(codes: list[str], start: str) -> str:
    """Return the first language code that begins with `start`, or else the first of all."""
    return next((code for code in codes if code.startswith(start)), codes[0])
