"""Text as SQL. It is all ASCII, so it means the same in every encoding and string syntax."""

import re
from collections.abc import Iterable


def literal(text: str) -> str:
    return "E'" + _escaped(text, r"\U{:08X}") + "'"


def identifier(name: str) -> str:
    return 'U&"' + _escaped(name, r"\+{:06X}") + '"'


def _escaped(text: str, escape: str) -> str:
    return re.sub(r"""[^ -~]|['"\\%]""", lambda match: escape.format(ord(match[0])), text)


def text_array(texts: Iterable[str]) -> str:
    return f"ARRAY[{', '.join(map(literal, texts))}]::pg_catalog.text[]"
