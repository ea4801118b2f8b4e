"""Distinguishes thousands separators from the commas of a tuple or a list."""

import re

# 1,234,567 and, in the Indian system, 12,34,567.
_GROUPED_NUMBER = r"(?<![\d.])(?<!\d,)(?:[1-9]\d{0,2}(?:,(?:\\!)?\d{3})+|[1-9]\d?(?:,\d\d)+,000)(?!,?\d)"
_TOKEN = re.compile(rf"(?P<opening>[(\[]|\\\{{|\\langle)|(?P<closing>[)\]]|\\\}}|\\rangle)|{_GROUPED_NUMBER}")


def remove_thousands_separators(text: str) -> str:
    """Returns "1200" for "1,200". "3, 4", "1,2" and "(1,200)" are unchanged.

    Between brackets, a comma separates thousands only if the elements are separated by a comma and a space.
    """
    depth = 0

    def replace_token(token: re.Match[str]) -> str:
        nonlocal depth
        depth += bool(token["opening"]) - bool(token["closing"])
        return token[0].replace(",", "") if depth <= 0 or ", " in text else token[0]

    return _TOKEN.sub(replace_token, text)
