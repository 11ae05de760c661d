// Labels from a model's terms, which are tags, title words and pairs of title words.

import { capitalizeText } from "./format.js";

const TASTE_NAME_TERM_COUNT = 3;

/** Return `terms` in lower case, without any that is a word of another, as "cake" is of "cake cases". */
export function removeRedundantTerms(terms) {
  const distinctTerms = [...new Set(terms.map((term) => term.toLowerCase()))];
  const isRedundant = (term) =>
    distinctTerms.some((other) => other !== term && other.split(" ").includes(term));
  return distinctTerms.filter((term) => !isRedundant(term));
}

/** Return a name for a taste: its first terms, or else the title in `products` of its first item. */
export function getTasteName({ number, tags, items }, products) {
  const terms = removeRedundantTerms(tags).slice(0, TASTE_NAME_TERM_COUNT);
  return capitalizeText(terms.join(", ")) || products.get(items[0])?.title || `Taste ${number}`;
}
