r"""Rewrite the notations that math-verify would misread. Nothing here decides equality.

Left alone, it reads `4.5e33` with Euler's number and `1\,000` as two numbers, and drops the
"million" of `5 million` and the `t` of `4t` as if they were units.
"""

import re
from decimal import Decimal

NUMBER = r"-?\d+(?:,\d{3})*(?:\.\d+)?"
# The exponent of ten that each word stands for.
_SCALES = {
    "hundred": 2,
    "thousand": 3,
    "million": 6,
    "billion": 9,
    "trillion": 12,
    "万": 4,
    "亿": 8,
}
_SCALE = "|".join(_SCALES)
_SPACE = r"(?:[\s~]|\\[,;: ])"
_TEXT = r"\\(?:text\w*|mathrm|mbox)\s*\{"
_WHOLE_NUMBER = r"(?<![\w.^/])(?<![/^] )(?<!\\div )(?<!\\sqrt )(\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)"

_GROUP_SEPARATOR = r"\\[,;: ]|,\\!|\{,\}|[~\u00a0\u2009\u202f]"
_GROUPED_DIGITS = re.compile(rf"(?<![\d.])\d{{1,3}}(?:(?:{_GROUP_SEPARATOR})\d{{3}})+(?!\d)")
_E_NOTATION = re.compile(rf"{_WHOLE_NUMBER}[eE]([-+]?\d{{1,3}})(?!\w|\.\d|\^)", re.ASCII)
_TIMES_TEN = re.compile(
    rf"{_WHOLE_NUMBER}{_SPACE}*(?:\\times|\\cdot|[×·*x]){_SPACE}*10\s*(?:\^|\*\*)\s*"
    r"(?:\{\s*([-+]?\d{1,3})\s*\}|([-+]?\d{1,3})(?!\d|\.\d))",
    re.ASCII,
)
_SCALED = re.compile(
    rf"{_WHOLE_NUMBER}(\$?){_SPACE}*({_TEXT}{_SPACE}*)?({_SCALE})s?(?![a-z])",
    re.IGNORECASE | re.ASCII,
)
_MAY_BE_EULERS_NUMBER = re.compile(r"(?<![\d.])([2-9]e)([-+]\d)(?!\d)")
_BOLD_DIGITS = re.compile(r"\\mathbf\s*\{(\d[\d .]*)\}")  # scanned texts have \mathbf{1 3} for 13
_NEGATIVE = re.compile(r"(^|\bis |: )(?:negative|minus) (?=\d)", re.IGNORECASE)
# A unit is in brackets, as in "9 (apples)", or is a usual letter after a space, as in "5 m".
_WITH_UNIT = re.compile(
    rf"([$€£]?{NUMBER}(?:/\d+|%)?) +"
    r"(?:\( *(?:[$€£%°mgshlL]|°?[^\W\d_](?:[^\W\d_]|[ ./'’-])+(?:\^?[23])?|°[CF])\)|[mgshL])\.?"
)
# These are in math-verify's list of units, which it drops from the end of an expression.
_LAST_VARIABLE = re.compile(
    r"(?<=[\d}\s])([cdghlmost]|ab|bc|by)"
    rf"(?={_SPACE}*(?:{_TEXT}[^{{}}]*\}}(?:\^\d)?| [a-z]{{2,}})?\s*$)"
)
_LATEX_CONTENT = re.compile(r"(?<=\$)[^$]+(?=\$)|(?<=\\[(\[]).+?(?=\\[)\]])", re.DOTALL)


def with_plain_numbers(text: str) -> str:
    """Write each number in digits alone, so that `1.5e3` and `1.5 thousand` become `1500`."""
    text = _NEGATIVE.sub(r"\1-", text.replace("−", "-"))
    text = _BOLD_DIGITS.sub(lambda match: match[1].replace(" ", "").rstrip("."), text)
    text = _GROUPED_DIGITS.sub(lambda match: re.sub(r"\D", "", match[0]), text)
    text = _E_NOTATION.sub(lambda match: _shifted(match[1], int(match[2])), text)
    text = _TIMES_TEN.sub(lambda match: _shifted(match[1], int(match[2] or match[3])), text)
    count = 1
    while count:  # "5 hundred thousand" takes two rounds
        text, count = _SCALED.subn(_scaled, text)
    return text


def _shifted(number: str, exponent: int) -> str:
    """Multiply a number by a power of ten, and return it in plain digits."""
    return format(Decimal(f"{number.replace(',', '')}e{exponent}"), "f")


def _scaled(match: re.Match[str]) -> str:
    """Replace a match such as "5 million" with its value in digits."""
    number, dollar, text_command, word = match.groups("")
    return _shifted(number, _SCALES[word.lower()]) + dollar + text_command


def with_eulers_number(text: str) -> str:
    """Return the other reading of a text such as `2e-1`, which is 0.2 or 2e minus 1."""
    return _MAY_BE_EULERS_NUMBER.sub(r"\1 \2", text)


def without_unit(text: str) -> str:
    """Return the number of a text such as "9 (apples)" or "5 m", and any other text as it is."""
    match = _WITH_UNIT.fullmatch(text)
    return match[1] if match else text


def with_scale_applied(text: str) -> str:
    """Move a scale out of a unit's brackets: "5 (million people)" becomes "5 million"."""
    return re.sub(rf"(?<=\d) +\(({_SCALE})s?\b[^()]*\)$", r" \1", text)


def keeping_variables(latex: str) -> str:
    """Put a last variable in braces, where math-verify doesn't take it for a unit."""
    return _LAST_VARIABLE.sub(r"{\1}", latex)


def keeping_variables_in_prose(prose: str) -> str:
    """Do what `keeping_variables` does for each piece of LaTeX between delimiters."""
    return _LATEX_CONTENT.sub(lambda match: keeping_variables(match[0]), prose)
