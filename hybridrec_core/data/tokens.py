"""Title tokenization and tag normalization (Sumi et al., section 4.2)."""

import re
import unicodedata
from functools import lru_cache

from Stemmer import Stemmer

_LANGUAGE_BY_SCRIPT = {
    "ARABIC": "arabic",
    "ARMENIAN": "armenian",
    "CYRILLIC": "russian",
    "DEVANAGARI": "hindi",
    "GREEK": "greek",
    "TAMIL": "tamil",
}
_WORD_SEPARATORS = re.compile(r"[\s_\-\u2010-\u2015\u200b\u00ad\ufeff]+")
_PUNCTUATION = re.compile(r"[\s!-/:-@\[-`{-~\u2010-\u2027\u3001-\u3011]+")


@lru_cache(2**18)
def normalize_term(text: str, language: str) -> str:
    """Return a key shared by spellings of `text` that differ in case, spacing, Unicode form or inflection.

    Each word is stemmed in the language of its script, or in `language` if the script implies none.
    """
    key = ""
    for word in _WORD_SEPARATORS.split(unicodedata.normalize("NFKC", text.casefold()).casefold()):
        if not word:
            continue
        script = unicodedata.name(word[0], " ").split(" ")[0]
        stem = Stemmer(_LANGUAGE_BY_SCRIPT.get(script, language), 0).stemWord(word)
        if key[-1:].isdigit() and stem[:1].isdigit():
            key += " "  # "1 2" must differ from "12"
        key += stem
    return key


def tokenize_title(title: str) -> list[str]:
    """Split `title` at whitespace and punctuation. The first and last token may be empty."""
    return _PUNCTUATION.split(title)
