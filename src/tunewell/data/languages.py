"""Finds the columns of a translation data set, and matches them to a model's language codes."""

import json
import re
from contextlib import suppress

from tunewell.data.columns import Roles
from tunewell.data.rows import Chunk, folded

# Each language's English name, its ISO 639-1 code, and the three-letter codes that are in use.
_SPELLINGS = """
afrikaans af afr, albanian sq sqi als, amharic am amh, arabic ar ara arb, armenian hy hye,
assamese as asm, azerbaijani az aze azj, basque eu eus, belarusian be bel, bengali bn ben,
bosnian bs bos, bulgarian bg bul, burmese my mya, catalan ca cat, chinese zh zho cmn,
croatian hr hrv, czech cs ces, danish da dan, dutch nl nld, english en eng, esperanto eo epo,
estonian et est, finnish fi fin, french fr fra fre, galician gl glg, georgian ka kat,
german de deu ger, greek el ell, gujarati gu guj, hausa ha hau, hebrew he heb, hindi hi hin,
hungarian hu hun, icelandic is isl, igbo ig ibo, indonesian id ind, irish ga gle, italian it ita,
japanese ja jpn, javanese jv jav, kannada kn kan, kazakh kk kaz, khmer km khm, kinyarwanda rw kin,
korean ko kor, kyrgyz ky kir, lao lo, latvian lv lav lvs, lithuanian lt lit, luganda lg lug,
macedonian mk mkd, malagasy mg mlg plt, malay ms msa zsm, malayalam ml mal, maltese mt mlt,
marathi mr mar, mongolian mn mon khk, nepali ne nep npi, norwegian no nb nor nob, odia or ori ory,
pashto ps pus pbt, persian fa fas pes, polish pl pol, portuguese pt por, punjabi pa pan,
romanian ro ron, russian ru rus, serbian sr srp, sinhala si sin, slovak sk slk, slovenian sl slv,
somali so som, spanish es spa, swahili sw swa swh, swedish sv swe, tagalog tl tgl, tajik tg tgk,
tamil ta tam, telugu te tel, thai th tha, turkish tr tur, ukrainian uk ukr, urdu ur urd,
uzbek uz uzb uzn, vietnamese vi vie, welsh cy cym, wolof wo wol, xhosa xh xho, yoruba yo yor,
zulu zu zul
"""
_LANGUAGES = {word: entry.split()[0] for entry in _SPELLINGS.split(",") for word in entry.split()}
_AFFIX = re.compile(r"^(text|sentence)_|_(text|sentence)s?$")
_SCRIPT_OR_REGION = re.compile(r"([a-z]{2}|[a-z]{4})?")
_ROW_NUMBERS = ("id", "no")  # These mean Indonesian and Norwegian only if they hold sentences.


def find_columns(sample: Chunk) -> list[str]:
    """Return the fields of a `translation` column, or else the columns named after languages."""
    named = [name for name in sample.columns if _language_of(_code_in(name))]
    names = _fields(sample) or [name for name in named if _holds_text(sample, name)]
    return names if len(names) > 1 else []


def direction(sample: Chunk, source: str | None, target: str | None) -> Roles:
    """Return the prompt and response columns for translating from `source` to `target`.

    If only one language is given and the rows have two, the other column takes the other role.
    A language with several possible columns, such as `zh_CN` and `zh_TW`, gets none of them.

    Example:
        `eng_Latn` and `fra_Latn` give `{"prompt": ["en"], "response": ["fr"]}`.
    """
    if not source and not target:
        return {}
    names = _fields(sample) or list(sample.columns)
    roles = {}
    for role, code in (("prompt", source), ("response", target)):
        if not code:
            continue
        exact = [name for name in names if _code_in(name) == folded(code)]
        matches = exact or [name for name in names if _are_alike(_code_in(name), folded(code))]
        if len(matches) == 1 and _holds_text(sample, matches[0]):
            roles[role] = matches
    if not source or not target:
        others = [name for name in find_columns(sample) if [name] not in roles.values()]
        if not roles or len(others) != 1:
            return {}
        roles = {"prompt": others, "response": others} | roles
    return {} if roles.get("prompt") == roles.get("response") else roles


def named_by(column: str) -> str | None:
    """Return the language that a column's name or a model's code stands for, if any."""
    return _language_of(_code_in(column))


def _fields(sample: Chunk) -> list[str]:
    """Return the dotted paths of the texts within a `translation` column."""
    fields: dict[str, None] = {}
    for cell in sample.cells("translation"):
        if isinstance(cell, str) and cell.startswith("{"):  # JSON, in a table's cell
            with suppress(ValueError, RecursionError):
                cell = json.loads(cell)
        if isinstance(cell, dict):
            fields |= {field: None for field, text in cell.items() if isinstance(text, str)}
    return [f"translation.{field}" for field in fields]


def _code_in(name: str) -> str:
    """Strip a column's name to its language code, as from `text_en` or `translation.en`."""
    return _AFFIX.sub("", folded(name).removeprefix("translation."))


def _language_of(code: str) -> str | None:
    """Return the language of a normalised code such as `en`, `en_xx` or `eng_latn`, or None."""
    base, _, qualifier = code.partition("_")
    if not _SCRIPT_OR_REGION.fullmatch(qualifier):
        return None
    return _LANGUAGES.get(base)


def _are_alike(first: str, second: str) -> bool:
    """Return whether two normalised codes name one language, with no other script or region."""
    base, _, qualifier = first.partition("_")
    other_base, _, other_qualifier = second.partition("_")
    if qualifier and len(qualifier) == len(other_qualifier) and qualifier != other_qualifier:
        return "xx" in (qualifier, other_qualifier) and base == other_base  # mBART's "any region"
    return (_language_of(first) or first) == (_language_of(second) or other_base)


def _holds_text(sample: Chunk, name: str) -> bool:
    """Return whether most of a column's strings are text, rather than numbers or ids."""
    texts = [cell for cell in sample.cells(name) if isinstance(cell, str) and cell.strip()]
    pattern = r"[^\W\d_] +[^\W\d_]" if name in _ROW_NUMBERS else r"[^\W\d_]"
    return sum(bool(re.search(pattern, text)) for text in texts) > len(texts) / 2
