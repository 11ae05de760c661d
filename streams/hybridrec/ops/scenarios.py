"""What a preview can be made of: the configured scenarios and experiments, and the catalogue's fields.

The struct names are public, as OpenAPI schema names.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from hybridrec.domain.catalogue import Catalogue, ItemRecord
from hybridrec.settings import Settings

MAX_EXAMPLE_VALUES = 30

type Value = str | float | bool


class ScenarioListing(Struct, kw_only=True):
    """Each scenario's request fields, and each experiment's scenario for each arm, by name.

    `fields` has the commonest values of each field that a filter can test, other than `item` and `tags`.
    """

    scenarios: dict[str, dict[str, Any]]
    experiments: dict[str, dict[str, str]]
    fields: dict[str, list[Value]]


def list_scenarios(settings: Settings, catalogue: Catalogue) -> ScenarioListing:
    """Return the scenarios and experiments of `settings`, and the fields of all of `catalogue`."""
    value_counts: dict[str, Counter[Value]] = defaultdict(Counter)
    for record in catalogue.records.values():
        for name, value in _iterate_field_values(record):
            value_counts[name][value] += 1
    return ScenarioListing(
        scenarios=settings.scenarios,
        experiments={name: experiment.arms for name, experiment in settings.experiments.items()},
        fields={
            name: [value for value, _ in counts.most_common(MAX_EXAMPLE_VALUES)]
            for name, counts in sorted(value_counts.items())
        },
    )


def _iterate_field_values(record: ItemRecord) -> Iterator[tuple[str, Value]]:
    """Yield the name and the value of each field that `record` sets; for a list, once for each element."""
    fields = {"price": record.price, "group": record.group, "categories": record.categories}
    for name, value in (record.attributes | fields).items():
        if isinstance(value, list):
            yield from ((name, element) for element in value)
        elif value is not None:
            yield name, value
