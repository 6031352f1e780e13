"""Numbers as a certificate prints them: rounded to the safe side."""

import math
from decimal import ROUND_CEILING, Context, Decimal


def rounded(value: float, digits: int, direction: str = ROUND_CEILING, times: int = 1) -> str:
    return significant_digits(times * Decimal(repr(value)), digits, direction)


def significant_digits(value: Decimal, digits: int, direction: str) -> str:
    return f"{Context(digits, direction).create_decimal(value).normalize():,f}"


def count_in_words(count: int) -> str:
    return f"{count:,}" if count < 10**6 else f"2^{math.log2(count):.4g}"
