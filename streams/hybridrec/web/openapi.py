"""The OpenAPI document, with the JSON Schemas of the Kafka messages, generated from the code's types."""

import inspect
from importlib.metadata import version
from typing import Any

import msgspec

from hybridrec.domain import responses
from hybridrec.domain.events import EVENT_CLASSES, MAX_ID_LENGTH
from hybridrec.web import experiments, operations, routes
from hybridrec.web.query_string import JSON_PARAMETERS
from hybridrec.web.routing import JSON_MEDIA_TYPE, PATH_PARAMETER_PATTERN, Route

type JsonObject = dict[str, Any]

ROUTES = [*routes.ROUTES, *experiments.ROUTES, *operations.ROUTES]
MESSAGE_TYPES: dict[Any, Any] = {
    **EVENT_CLASSES,
    "recommendations": responses.Recommendations,
    "cold-start": responses.ColdStart,
    "models": responses.ModelRecord,
    "dead-letters": responses.DeadLetter,
}
ERROR_DESCRIPTIONS = {
    "400": "The request is malformed, or exceeds a limit",
    "401": "The key is missing or wrong",
    "403": "The read key does not allow this",
    "404": "No such user or item",
    "409": "The request conflicts with the current models",
    "413": "The body is too large",
    "415": "The body is not declared as JSON",
    "503": "Kafka or Redis is unreachable, or the worker is overloaded",
}


def build_document() -> JsonObject:
    """Return the OpenAPI 3.1 document of ROUTES."""
    route_types = [
        route_type
        for route in ROUTES
        for route_type in (route.response_type, route.query_type, route.body_type)
        if route_type
    ]
    types = list(dict.fromkeys([*route_types, responses.Refusal, *MESSAGE_TYPES.values()]))
    schemas, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    schemas_by_type = dict(zip(types, schemas, strict=True))
    paths: dict[str, JsonObject] = {}
    for route in ROUTES:
        operation = _build_operation(route, schemas_by_type, components)
        paths.setdefault(route.path, {})[route.method.lower()] = operation
    return {
        "openapi": "3.1.0",
        "info": {"title": "hybridrec", "version": version("hybridrec")},
        "paths": paths,
        "components": {
            "schemas": components,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _build_operation(
    route: Route, schemas_by_type: dict[Any, JsonObject], components: JsonObject
) -> JsonObject:
    """Return the Operation Object of `route`. `components` holds the schema of each struct, by name."""

    def build_content(content_type: Any) -> JsonObject:
        media_type = route.media_type if content_type is str else JSON_MEDIA_TYPE
        return {media_type: {"schema": schemas_by_type[content_type]}}

    responses_by_status = {
        str(route.success_status): {"description": "Success", "content": build_content(route.response_type)}
    }
    for status, description in ERROR_DESCRIPTIONS.items():
        responses_by_status[status] = {
            "description": description,
            "content": build_content(responses.Refusal),
        }
    operation: JsonObject = {
        "summary": inspect.getdoc(route.handler),
        "parameters": _build_parameters(route, components),
        "security": [] if route.access == "public" else [{"key": []}, {}],
        "responses": responses_by_status,
    }
    if route.body_type:
        operation["requestBody"] = {"required": True, "content": build_content(route.body_type)}
    return operation


def _build_parameters(route: Route, components: JsonObject) -> list[JsonObject]:
    """Return the Parameter Objects of the path and the query string of `route`."""
    id_schema = {"type": "string", "minLength": 1, "maxLength": MAX_ID_LENGTH}
    parameters = [
        {"name": name, "in": "path", "required": True, "schema": id_schema}
        for name in PATH_PARAMETER_PATTERN.findall(route.path)
    ]
    query_schemas = components[route.query_type.__name__]["properties"] if route.query_type else {}
    for name, schema in query_schemas.items():
        alternatives = schema.get("anyOf", [schema])
        non_null_schema = next(option for option in alternatives if option.get("type") != "null")
        is_required = "default" not in schema
        encoding = {"schema": non_null_schema}
        if name in JSON_PARAMETERS:
            encoding = {"content": {JSON_MEDIA_TYPE: encoding}}
        parameters.append({"name": name, "in": "query", "required": is_required, **encoding})
    return parameters
