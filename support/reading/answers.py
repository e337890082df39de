"""Whether a written answer is the right one: by its whole text, by its last number, or by a regular expression."""

import re
from decimal import Decimal
from fractions import Fraction

NUMBER_PATTERN = "number"  # as a --pattern
NUMBER = re.compile(
    r"""
    (?P<minus> (?<![0-9A-Za-z)\]%]) [-−] \\?[$€£¥]? )?  # after a digit, letter or bracket it is a dash, or subtracts
    (?P<digits>
        (?: \d{1,3} (?:,\d{3})+ (?!\d) | \d+ ) (?:\.\d+)?  # 1,000.5 or 1000.5
        | (?<![\w.]) \.\d+                                 # .5
    )
    (?P<exponent> [eE] [-+]? \d{1,3} \b )?
    (?: / (?P<denominator> [1-9]\d{0,17} ) (?![.,]?\d) )?
    """,
    re.VERBOSE,
)
LATEX_THOUSANDS = re.compile(r"\{,\}|,\\!|\\,(?=\d{3})")  # 1{,}000 or 1,\!000 or 1\,000
LATEX_FRACTION = re.compile(r"(\d?)\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
MIXED_NUMBER = re.compile(r"(?<![\d.,/])(\d{1,9}) (\d{1,9})/(\d{1,9})(?![.,]?\d)")  # 2 1/2
FINAL_ANSWER = re.compile(r"^#### *\S*\d\S*\s*\Z", re.MULTILINE)  # how GSM8K ends each worked solution


def compared_part(text: str, pattern: str | None) -> str | Fraction | None:
    """A completion is right if this is the same for it as for the answer."""
    if not pattern:
        return text.strip()
    if pattern == NUMBER_PATTERN:
        return last_number(text)
    found = last_match(text, pattern).strip()
    number = NUMBER.fullmatch(found.lstrip("$€£¥").rstrip(".,"))
    if number:
        return value_of(number)
    return re.sub(r"(?<=\d),(?=\d{3})", "", found)  # the commas of 1,000


def last_match(text: str, pattern: str) -> str:
    """The last match, or the first of its groups that holds anything. A text without a match counts whole."""
    matches = list(re.finditer(pattern, text))
    if not matches:
        return text
    groups = [group for group in matches[-1].groups() if group]
    return groups[0] if groups else matches[-1][0]


def last_number(text: str) -> Fraction | None:
    text = LATEX_THOUSANDS.sub(",", text)
    text = LATEX_FRACTION.sub(lambda match: f"{match[1]} {match[2]}/{match[3]}".lstrip(), text)
    text = MIXED_NUMBER.sub(_as_one_fraction, text)
    matches = list(NUMBER.finditer(text))
    return value_of(matches[-1]) if matches else None


def _as_one_fraction(mixed: re.Match[str]) -> str:
    whole, numerator, denominator = map(int, mixed.groups())
    return f"{whole * denominator + numerator}/{denominator}" if numerator < denominator else mixed[0]


def value_of(number: re.Match[str]) -> Fraction:
    decimal = Decimal(number["digits"].replace(",", "") + (number["exponent"] or ""))
    value = Fraction(decimal) / int(number["denominator"] or 1)
    return -value if number["minus"] else value


def is_worked_solution(answer: str) -> bool:
    """Whether it ends in a line such as `#### 18`. Then that number is the answer, and the rest only leads to it."""
    return bool(FINAL_ANSWER.search(answer))


def paragraph_break(answers: list[str]) -> str:
    """A blank line, or more of them than any answer holds."""
    stop = "\n\n"
    while any(stop in answer.strip() for answer in answers):
        stop += "\n"
    return stop
