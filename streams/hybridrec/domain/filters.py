"""The filter language: parsing MongoDB-style filters into conditions on the fields of an item."""

import math
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from xxhash import xxh3_64_intdigest

from hybridrec.domain.events import InvalidEventError

MAX_FILTER_DEPTH = 16  # of $and, $or and $not
MAX_FILTER_CONDITIONS = 200
MAX_FILTER_VALUES = 10_000
MAX_QUOTED_LENGTH = 64  # of a name or a value in an error message
STRING_KEY_BITS = 53  # all that a float holds exactly
ID_FIELDS = ("item", "group", "categories", "tags")  # their integers are strings, as in events
RANGE_OPERATORS = ("$gt", "$gte", "$lt", "$lte")
FIELD_OPERATORS = ("$eq", "$ne", "$in", "$nin", *RANGE_OPERATORS, "$not")

type ValueType = Literal["string", "number", "boolean"]
VALUE_TYPES: dict[type, ValueType] = {str: "string", int: "number", float: "number", bool: "boolean"}


class TypedKey(NamedTuple):
    """A value as it is indexed. Within its type, a string's key is a hash and any other's the value."""

    value_type: ValueType
    key: float


class Condition(NamedTuple):
    """Holds if any value of `field` is in, or is in a range bounded by, `operands`; or else `is_negated`."""

    field: str
    operator: str  # `$in`, or one of RANGE_OPERATORS, which have one number
    operands: tuple[TypedKey, ...]
    is_negated: bool


class Junction(NamedTuple):
    """Holds if all of its `terms` do or, unless `requires_all`, if any does."""

    requires_all: bool
    terms: tuple[Expression, ...]


type Expression = Condition | Junction


def parse_filter(document: object) -> Expression:
    """Return the filter `document` with each negation moved to its conditions.

    Raises:
        InvalidEventError: It is malformed, or past a limit.
    """
    return _FilterParser().parse_document(document, depth=0, is_negated=False)


def parse_filters(documents: Iterable[object]) -> Expression:
    """Return the conjunction of the filters of one request, which share the limits on size."""
    parser = _FilterParser()
    return Junction(
        True, tuple(parser.parse_document(entry, depth=0, is_negated=False) for entry in documents)
    )


def iter_conditions(expression: Expression) -> Iterator[Condition]:
    """Iterate over the conditions of `expression`."""
    if isinstance(expression, Condition):
        yield expression
    else:
        for term in expression.terms:
            yield from iter_conditions(term)


def compute_key(value: str | float) -> TypedKey:
    """Return the key of a string, a boolean or a number."""
    if isinstance(value, str):
        digest = xxh3_64_intdigest(value.encode(errors="surrogatepass"))
        return TypedKey("string", float(digest >> (64 - STRING_KEY_BITS)))
    return TypedKey(VALUE_TYPES[type(value)], float(value))


def quote_value(value: object) -> str:
    """Return `value` for an error message, cut to MAX_QUOTED_LENGTH."""
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "an array"
    return "null" if value is None else repr(value)[:MAX_QUOTED_LENGTH]


def create_filter_error(message: str) -> InvalidEventError:
    """Return the error for an invalid filter, whose cause is `message`."""
    return InvalidEventError("invalid", f"filter: {message}")


class _FilterParser:
    """Parses filters, and counts their total size."""

    def __init__(self) -> None:
        self._condition_count = 0
        self._value_count = 0

    def parse_document(self, document: object, depth: int, *, is_negated: bool) -> Expression:
        """Parse an object of fields and logical operators, all of which must hold."""
        self._check_object(document, depth)
        assert isinstance(document, dict)
        if not document:
            self._count_condition(value_count=0)
        terms = []
        for name, operand in document.items():
            if name == "$not":
                terms.append(self.parse_document(operand, depth + 1, is_negated=not is_negated))
            elif name in ("$and", "$or"):
                if not (isinstance(operand, list) and operand):
                    raise create_filter_error(f"{name} takes an array of one or more filters")
                branches = (self.parse_document(term, depth + 1, is_negated=is_negated) for term in operand)
                terms.append(Junction((name == "$and") != is_negated, tuple(branches)))
            elif name.startswith("$"):
                raise create_filter_error(f"{quote_value(name)} is not a field, $and, $or or $not")
            else:
                terms.append(self._parse_field(name, operand, depth, is_negated=is_negated))
        return Junction(not is_negated, tuple(terms))

    def _parse_field(self, field: str, operators: object, depth: int, *, is_negated: bool) -> Expression:
        """Parse the value of `field`: an object of operators, all of which must hold, or a value to equal."""
        operators = operators if isinstance(operators, dict) else {"$eq": operators}
        self._check_object(operators, depth)
        if not operators:
            raise create_filter_error(f"{quote_value(field)} needs a value or an operator")
        terms = [
            self._parse_field(field, operand, depth + 1, is_negated=not is_negated)
            if operator == "$not"
            else self._parse_condition(field, operator, operand, is_negated=is_negated)
            for operator, operand in operators.items()
        ]
        return Junction(not is_negated, tuple(terms))

    def _parse_condition(self, field: str, operator: str, operand: object, *, is_negated: bool) -> Condition:
        subject = f"{operator} on {quote_value(field)}"
        if operator not in FIELD_OPERATORS:
            raise create_filter_error(
                f"{quote_value(operator)} on {quote_value(field)} is none of {' '.join(FIELD_OPERATORS)}"
            )
        takes_array = operator in ("$in", "$nin")
        if takes_array != isinstance(operand, list):
            expected = "an array" if takes_array else "one value; $in takes several"
            raise create_filter_error(f"{subject} takes {expected}")
        values = operand if isinstance(operand, list) else [operand]
        self._count_condition(len(values))
        keys = tuple(_parse_operand(field, value, subject) for value in values)
        if operator not in RANGE_OPERATORS:
            return Condition(field, "$in", keys, is_negated != (operator in ("$ne", "$nin")))
        if keys[0].value_type != "number":
            raise create_filter_error(f"{subject} compares only numbers, not a {keys[0].value_type}")
        return Condition(field, operator, keys, is_negated)

    def _check_object(self, document: object, depth: int) -> None:
        if not isinstance(document, dict):
            raise create_filter_error(f"expected an object, not {quote_value(document)}")
        if depth > MAX_FILTER_DEPTH:
            raise create_filter_error(f"its depth is over {MAX_FILTER_DEPTH}")

    def _count_condition(self, value_count: int) -> None:
        self._condition_count += 1
        self._value_count += value_count
        if self._condition_count > MAX_FILTER_CONDITIONS:
            raise create_filter_error(f"a request has at most {MAX_FILTER_CONDITIONS} conditions")
        if self._value_count > MAX_FILTER_VALUES:
            raise create_filter_error(f"a request has at most {MAX_FILTER_VALUES:,} values")


def _parse_operand(field: str, value: object, subject: str) -> TypedKey:
    """Return the key of a `value` that `field` is compared with. `subject` names the comparison."""
    if field in ID_FIELDS and type(value) is int:
        value = str(value)
    if isinstance(value, str) or (isinstance(value, int | float) and abs(value) < math.ldexp(1, 1023)):
        return compute_key(value)
    raise create_filter_error(
        f"{subject} takes a string, a finite number or a boolean, not {quote_value(value)}"
    )
