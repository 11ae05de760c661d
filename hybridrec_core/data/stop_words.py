"""Which content terms mean something to a reader."""

from functools import cache

import stopwords

from hybridrec_core.data.tokens import tokenize_title


def is_meaningful_term(label: str, language: str, *, is_tag: bool) -> bool:
    """Return whether the term `label` can be shown to a customer as a reason.

    It needs a word that is neither a stop word of `language`, a number nor a single ASCII letter. Unless
    `is_tag`, it may be a fragment of a title such as "set of", so it must not start or end with a stop word.
    """
    words = [word for word in tokenize_title(label.casefold()) if word]
    stop_words = _load_stop_words(language)
    has_content_word = any(
        word not in stop_words and any(map(str.isalpha, word)) and (len(word) > 1 or not word.isascii())
        for word in words
    )
    return has_content_word and (is_tag or stop_words.isdisjoint((words[0], words[-1])))


@cache
def _load_stop_words(language: str) -> frozenset[str]:
    """Return the stop words of `language`; none if the library has no list for it."""
    return frozenset(stopwords.safe_get_stopwords(language))
