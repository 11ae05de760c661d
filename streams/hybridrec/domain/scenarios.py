"""Scenarios: named defaults for the fields of a request."""

from collections.abc import Iterator
from typing import Any

import msgspec

from hybridrec.domain.events import InvalidEventError
from hybridrec.domain.filters import parse_filters, quote_value
from hybridrec.domain.offers import OfferIndex
from hybridrec.domain.requests import Ask, Filter, Hours, ListQuery
from hybridrec.errors import Problem
from hybridrec.settings import DEFAULT_SCENARIO, EXTERNAL_SCENARIO, MAX_TOP, Experiment, Settings

PER_REQUEST_FIELDS = ("user", "scenario", "experiment", "model", "tastes")  # which no scenario may have


class Scenario(Ask, kw_only=True):
    """The fields of every kind of request."""

    hours: Hours | None = None


_UNSET_VALUES = msgspec.structs.asdict(Scenario())


class Scenarios:
    """The scenarios and experiments of the settings. Construction raises `Problem` for an invalid one."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._scenarios = {DEFAULT_SCENARIO: Scenario()}
        for name, fields in settings.scenarios.items():
            try:
                self._scenarios[name] = _parse_scenario(fields)
            except (msgspec.ValidationError, InvalidEventError) as error:
                raise Problem(f"scenarios.{name}: {error}") from None
        self._setting_defaults = Scenario(
            top=settings.top,
            repeats=settings.repeats,
            repeat_after_days=settings.repeat_after_days,
            unseen=settings.unseen,
        )
        try:
            self.apply_defaults(Ask())  # the request of published lists, which takes `top` from `settings`
        except InvalidEventError as error:
            raise Problem(f"scenarios.{DEFAULT_SCENARIO}: {error}") from None

    def apply_defaults[Request: ListQuery](
        self, request: Request, scenario_name: str | None = None
    ) -> Request:
        """Return `request` with what it leaves out taken from a scenario, and then from the settings.

        The scenario is `scenario_name`, or else the request's, or else the default one. The result has a
        `top` and an `offset`, and names no scenario or experiment.

        Raises:
            InvalidEventError: There is no such scenario, or the page ends past MAX_TOP.
        """
        name = scenario_name or request.scenario or DEFAULT_SCENARIO
        scenario = self._get_scenario(name)
        fields = msgspec.structs.asdict(request)
        fields.update(scenario=None, experiment=None)
        candidates = scenario.candidates if request.candidates is None else request.candidates
        has_explicit_top = request.top or (scenario.top and name != DEFAULT_SCENARIO)
        for defaults in (scenario, self._setting_defaults):
            has_repeat_rule = fields["repeats"] is not None
            for field, value in _iter_set_fields(defaults):
                is_overridden = field == "repeat_after_days" and has_repeat_rule
                if field in fields and _is_unset(field, fields[field]) and not is_overridden:
                    fields[field] = value
        offset = fields["offset"] = fields["offset"] or 0
        if candidates is not None and not has_explicit_top:
            fields["top"] = max(len(candidates) - offset, 1)
        _check_page(offset, fields["top"])
        return type(request)(**fields)

    def get_experiment(self, request: ListQuery) -> Experiment | None:
        """Return the experiment that `request` names, if any. Raise `InvalidEventError` if it cannot join."""
        if request.experiment is None:
            return None
        if request.experiment not in self._settings.experiments:
            raise InvalidEventError("invalid", f"there is no experiment {quote_value(request.experiment)}")
        if request.user is None:
            raise InvalidEventError("invalid", "`experiment` needs a `user`, whom it assigns to an arm")
        if request.scenario is not None:
            raise InvalidEventError("invalid", "`experiment` selects the scenario, so leave out `scenario`")
        return self._settings.experiments[request.experiment]

    def may_explain(self, request: Filter) -> bool:
        """Return whether `request`, or a scenario that it may follow, asks for reasons."""
        experiment = self._settings.experiments.get(request.experiment or "")
        names = set(experiment.arms.values()) if experiment else {request.scenario or DEFAULT_SCENARIO}
        return request.explain or any(
            self._get_scenario(name).explain for name in names - {EXTERNAL_SCENARIO}
        )

    def list_problems(self, offers: OfferIndex) -> list[str]:
        """Return a message for each condition of a scenario that matches nothing, given `offers`."""
        problems = (
            f"scenario {name!r} has a condition that matches nothing: {problem}"
            for name, scenario in self._scenarios.items()
            for problem in offers.list_problems(parse_filters(scenario.list_filters()))
        )
        return list(dict.fromkeys(problems))

    def _get_scenario(self, name: str) -> Scenario:
        if name not in self._scenarios:
            raise InvalidEventError("invalid", f"there is no scenario {quote_value(name)}")
        return self._scenarios[name]


def _parse_scenario(fields: dict[str, Any]) -> Scenario:
    """Return the scenario with `fields`. Raises `msgspec.ValidationError` or `InvalidEventError`."""
    if forbidden_fields := fields.keys() & PER_REQUEST_FIELDS:
        raise InvalidEventError("invalid", f"`{min(forbidden_fields)}` belongs in a request")
    scenario = msgspec.convert(fields, Scenario)
    parse_filters(scenario.list_filters())
    _check_page(scenario.offset or 0, scenario.top or 0)
    return scenario


def _check_page(offset: int, top: int) -> None:
    """Raise `InvalidEventError` if the page of `top` items after `offset` ends past MAX_TOP."""
    if offset + top > MAX_TOP:
        raise InvalidEventError(
            "invalid", f"`offset` + `top` must be at most {MAX_TOP:,}, not {offset} + {top}"
        )


def _iter_set_fields(scenario: Scenario) -> Iterator[tuple[str, Any]]:
    """Iterate over the name and the value of each field that `scenario` sets."""
    fields = msgspec.structs.asdict(scenario).items()
    return ((field, value) for field, value in fields if not _is_unset(field, value))


def _is_unset(field: str, value: object) -> bool:
    return bool(value == _UNSET_VALUES[field])
