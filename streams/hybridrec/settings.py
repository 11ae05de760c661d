"""Every setting, defined once. Each is a flag, a HYBRIDREC_* variable and a key of hybridrec.toml."""

import ipaddress
import json
import os
import re
from datetime import datetime
from itertools import permutations
from pathlib import Path
from typing import Annotated, Any, Literal, Self, override
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import to_json
from pydantic_settings import (
    BaseSettings,
    PydanticBaseSettingsSource,
    SettingsConfigDict,
    TomlConfigSettingsSource,
)

from hybridrec.errors import Problem
from hybridrec.redis_url import RedisUrl, parse_redis_url
from hybridrec_core.options import DEFAULT_EXPLORATION_SHARE, CommaSeparated, Options

InputKind = Literal["purchases", "tags", "items"]
OutputKind = Literal["recommendations", "cold-start", "models", "dead-letters"]
Role = Literal["ingest", "train", "serve"]
Scalar = str | int | float | bool
ShortName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.-]{1,100}$")]
MAX_TOP = 1000
MAX_ARMS = 16
DEFAULT_SCENARIO = "default"  # of published lists, and of a request that names none
EXTERNAL_SCENARIO = "external"  # an arm's scenario that stands for the shop's own recommender
BUILTIN_EVENT_TYPES = ("purchase", "return", "forget", "dismiss", "merge")
DEFAULT_EVENT_WEIGHTS = {"view": 0.2, "cart": 0.5}
_REGISTRY_URL = re.compile(r"https?://([^/?#\[\]]*@)?([\w.-]+|\[[0-9a-fA-F:]+\])(:\d{1,5})?(/[^@?#,\s]*)?")
_JsonEncoded = BeforeValidator(lambda value: json.loads(value) if isinstance(value, str) else value)


def is_loopback(host: str) -> bool:
    """Return whether `host` is `localhost` or a loopback IP address."""
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Source(BaseModel):
    """One of a shop's own topics, and how to read events from its records."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    topic: str
    """The topic's name. It is only ever read."""
    kind: InputKind = "purchases"
    """What its records become."""
    format: Literal["json", "avro", "protobuf", "json-schema", "debezium"] = "json"
    """`json` or `debezium`; or `avro`, `protobuf` or `json-schema`, which need `schema_registry`."""
    each: str | None = None
    """The path of an array. Each element gives one event; paths through it mean that element."""
    fields: dict[str, str | list[str]]
    """For each field of the event, its path in the record. Of several, the first that is present is used."""
    values: dict[str, dict[str, Scalar]] = {}
    """For a field, what each of the shop's values stands for; `*` matches any other, or none."""
    where: dict[str, Scalar | list[Scalar]] = {}
    """Only records that hold one of these values at each of these paths are read; `*` is any value."""
    since: datetime | None = None
    """Records that Kafka received before this time are skipped. One without a timestamp is read."""
    decimals: dict[str, Annotated[int, Field(ge=-1000, le=1000)]] = {}
    """For `debezium` as JSON without schemas: the scale of each NUMERIC or DECIMAL column that is used."""

    @field_validator("fields", "values", mode="before")
    @classmethod
    def _flatten_attributes(cls, table: object) -> object:
        """Return `table` with the key `attributes.NAME`, which TOML reads as a nested table unless quoted."""
        if not isinstance(table, dict) or not isinstance(attributes := table.get("attributes"), dict):
            return table
        other_entries = {key: value for key, value in table.items() if key != "attributes"}
        return other_entries | {f"attributes.{name}": value for name, value in attributes.items()}


class Experiment(BaseModel):
    """An A/B test: its arms, and how users are divided among them."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    arms: dict[ShortName, str] = Field(min_length=2, max_length=MAX_ARMS)
    """Each arm's scenario, or `external` for the shop's own recommender. The first arm is the control."""
    split: dict[str, Annotated[float, Field(gt=0, allow_inf_nan=False)]] | None = None
    """Each arm's weight. By default the arms are equal."""

    @model_validator(mode="after")
    def _validate_split(self) -> Self:
        if self.split is not None and self.split.keys() != self.arms.keys():
            raise ValueError(f"split must give a weight to exactly these arms: {', '.join(self.arms)}")
        return self

    @property
    def shares(self) -> dict[str, float]:
        """Each arm's expected fraction of the users, in the order of `arms`."""
        weights = self.split or dict.fromkeys(self.arms, 1.0)
        total_weight = sum(weights.values())
        return {arm: weights[arm] / total_weight for arm in self.arms}


class Settings(BaseSettings, Options):
    """Arguments come first, then variables, then hybridrec.toml (or the file in HYBRIDREC_CONFIG)."""

    model_config = SettingsConfigDict(
        env_prefix="HYBRIDREC_", hide_input_in_errors=True, enable_decoding=False
    )

    kafka: str = Field(default="127.0.0.1:9092", pattern=r"^[^\s/@]+$")
    """Kafka's brokers, as host:port, separated by commas."""
    kafka_tls: bool = False
    """Whether to reach Kafka over TLS."""
    kafka_ca: Path | None = None
    """A file of certificates to trust for Kafka and the schema registry, in place of the system's."""
    kafka_certificate: Path | None = None
    """A PEM file with the client certificate for mutual TLS, and any intermediate certificates."""
    kafka_key: Path | None = None
    """A PEM file with the client's private key, unless `kafka_certificate` holds it."""
    kafka_key_password: SecretStr | None = None
    """The password of the private key, if it is encrypted."""
    kafka_sasl: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", "OAUTHBEARER"] = "PLAIN"
    """The SASL mechanism. All but OAUTHBEARER are used only when there is a user name."""
    kafka_username: str | None = None
    """The SASL user name; for OAUTHBEARER, the client id."""
    kafka_password: SecretStr | None = None
    """The SASL password; for OAUTHBEARER, the client secret."""
    kafka_token_url: str | None = None
    """For OAUTHBEARER: the https:// endpoint that issues tokens for the client credentials grant."""
    kafka_token_scope: str | None = None
    """For OAUTHBEARER: the scope to request."""
    kafka_token_file: Path | None = None
    """For OAUTHBEARER, in place of `kafka_token_url`: a file with a token, read for each connection."""
    kafka_sasl_extensions: Annotated[dict[str, str] | None, _JsonEncoded] = None
    """For OAUTHBEARER: SASL extensions such as `logicalCluster`, as JSON."""
    schema_registry: SecretStr | None = None
    """The URL of the sources' schema registry, with user:password@ if it needs them."""
    redis: SecretStr = SecretStr("redis://127.0.0.1:6379/0")
    """Redis, nodes of a Redis Cluster, or Sentinels. TLS: rediss://:password@host:port?ssl_ca_certs=FILE."""
    name: str = Field(default="hybridrec", pattern=r"^[A-Za-z0-9_.-]{1,100}$")
    """The prefix of topics, consumer groups and Redis keys."""
    shards: int = Field(default=16, ge=1, le=1024)
    """How many shards the store has. It is fixed once there is data."""
    partitions: int = Field(default=4, ge=1)
    """The partitions of the purchases and recommendations topics, when they are created."""

    roles: Annotated[tuple[Role, ...], CommaSeparated] = ("ingest", "train", "serve")
    """The jobs that this worker does."""
    http_host: str = "127.0.0.1"
    """The address to answer HTTP on. Any but loopback needs an API key."""
    http_port: int = Field(default=6066, ge=1, le=65535)
    """The port to answer HTTP on."""
    api_key: SecretStr | None = None
    """The key for every route, sent as `Authorization: Bearer KEY`."""
    read_key: SecretStr | None = None
    """A key for storefronts, which gets lists of items and nothing else."""

    log_json: bool = False
    """Whether to log JSON, one object a line."""
    stuck_after: float = Field(default=600, gt=0)
    """Seconds without a heartbeat from an agent, after which /healthz fails."""
    dask: str | None = None
    """The address of a Dask scheduler to train on. Its workers must be able to reach Redis."""

    top: int = Field(default=10, ge=1, le=MAX_TOP)
    """Items in a list."""
    repeats: bool = False
    """Whether a list may hold items that its user has bought."""
    repeat_after_days: float | None = Field(default=None, gt=0, le=36_500)
    """A bought item may be in a list again after this many days. It overrides the `repeats` setting."""
    unseen: bool = False
    """Whether a list holds only items that its user has no event of, not even a view."""
    exploration_share: float = Field(default=DEFAULT_EXPLORATION_SHARE, ge=0, le=1)
    """The largest share of all list slots that new items get beyond what their scores earn. 0 is none."""
    audience: int = Field(default=100, ge=1, le=MAX_TOP)
    """Users in a cold-start record."""
    cold_buyers: int = Field(default=3, ge=1)
    """An item has a cold-start record until it has this many buyers."""
    visitors: bool = True
    """Whether users who have bought nothing get published lists and join audiences."""
    weights: Annotated[dict[str, Annotated[float, Field(gt=0, le=100)]], _JsonEncoded] = Field(
        default=DEFAULT_EVENT_WEIGHTS, validate_default=True
    )
    """Event types beside purchase, each with its weight against a purchase, as JSON."""
    neutral_rating: float = Field(default=3, ge=0)
    """A rating above this is a like, and any other a dislike. A rating of 0 is no rating."""
    horizon_days: float | None = Field(default=None, gt=0)
    """Drop events this many days older than the latest ones. By default all are kept."""
    feature_length: int | None = Field(default=None, ge=1)
    """The length of items' feature vectors: by default, the commonest."""
    train_every: float | None = Field(default=None, gt=0)
    """Seconds between trainings, if anything has changed. By default 60, or more for a model over 12 MB."""
    sources: Annotated[tuple[Source, ...], _JsonEncoded] = ()
    """The shop's own topics to read."""
    scenarios: Annotated[dict[ShortName, dict[str, Any]], _JsonEncoded] = {}
    """Defaults for request fields, by name. Published lists follow the one called `default`."""
    experiments: Annotated[dict[ShortName, Experiment], _JsonEncoded] = {}
    """A/B tests by name, each with `arms` and an optional `split`."""

    @field_validator("weights")
    @classmethod
    def _add_default_weights(cls, weights: dict[str, float]) -> dict[str, float]:
        if reserved_types := weights.keys() & BUILTIN_EVENT_TYPES:
            remedy = "remove it, or give your own events of that type another name"
            raise ValueError(f"the type {min(reserved_types)} has no weight to set, being built in: {remedy}")
        return DEFAULT_EVENT_WEIGHTS | weights

    @model_validator(mode="after")
    def _validate_scenario_names(self) -> Self:
        if EXTERNAL_SCENARIO in self.scenarios:
            raise ValueError(f"no scenario may be called {EXTERNAL_SCENARIO!r}: it marks an experiment's arm")
        known_names = {EXTERNAL_SCENARIO, DEFAULT_SCENARIO, *self.scenarios}
        for name, experiment in self.experiments.items():
            if unknown_names := set(experiment.arms.values()) - known_names:
                raise ValueError(f"experiments.{name}: there is no scenario {min(unknown_names)!r}")
        return self

    @field_validator("redis")
    @classmethod
    def _validate_redis_url(cls, url: SecretStr) -> SecretStr:
        parse_redis_url(url.get_secret_value())
        return url

    @field_validator("sources")
    @classmethod
    def _validate_table_sources(cls, sources: tuple[Source, ...]) -> tuple[Source, ...]:
        for source, other in permutations(sources, 2):
            is_same_table = source.format == "debezium" and (source.topic, source.kind) == (
                other.topic,
                other.kind,
            )
            if is_same_table and (source.format, source.since) != (other.format, other.since):
                raise ValueError(
                    f"the {source.kind} sources of {source.topic} need the same `format` and `since`"
                )
        return sources

    @field_validator("schema_registry")
    @classmethod
    def _validate_registry_url(cls, url: SecretStr | None) -> SecretStr | None:
        if url and not _REGISTRY_URL.fullmatch(url.get_secret_value()):
            raise ValueError(
                "must be http(s)://[user:password@]host[:port][/path], with /, ?, #, [ and ] in a password"
                " percent-encoded"
            )
        return url or None

    @field_validator("kafka_token_url")
    @classmethod
    def _validate_token_url(cls, url: str | None) -> str | None:
        if url is None:
            return None
        if "@" in url:
            raise ValueError("must hold no credentials: set kafka_username and kafka_password")
        parts = urlsplit(url)
        if parts.scheme != "https" and not (parts.scheme == "http" and is_loopback(parts.hostname or "")):
            raise ValueError("must start with https://, because the client secret is sent to it")
        return url

    @model_validator(mode="after")
    def _validate_kafka_security(self) -> Self:
        if self.kafka_certificate and not self.kafka_tls:
            raise ValueError("kafka_certificate needs kafka_tls")
        if self.kafka_key and not self.kafka_certificate:
            raise ValueError("kafka_key needs kafka_certificate")
        uses_oauth = self.kafka_sasl == "OAUTHBEARER"
        if uses_oauth and bool(self.kafka_token_url) == bool(self.kafka_token_file):
            raise ValueError("kafka_sasl OAUTHBEARER needs either kafka_token_url or kafka_token_file")
        if not uses_oauth and (self.kafka_token_url or self.kafka_token_file):
            raise ValueError("kafka_token_url and kafka_token_file need kafka_sasl OAUTHBEARER")
        if self.kafka_token_url and not self.kafka_username:
            raise ValueError("kafka_token_url needs the client id in kafka_username")
        return self

    @field_validator("api_key", "read_key")
    @classmethod
    def _discard_empty_key(cls, key: SecretStr | None) -> SecretStr | None:
        return key or None

    @model_validator(mode="after")
    def _require_key_off_loopback(self) -> Self:
        if not self.api_key and not is_loopback(self.http_host):
            raise ValueError(f"serving HTTP on {self.http_host!r} needs an API key: set HYBRIDREC_API_KEY")
        return self

    @classmethod
    @override
    def settings_customise_sources(
        cls, settings_cls: type[BaseSettings], *_: Any, **sources: PydanticBaseSettingsSource
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        configured_path = os.environ.get("HYBRIDREC_CONFIG")
        path = Path(configured_path).resolve(strict=True) if configured_path else Path("hybridrec.toml")
        file_source = TomlConfigSettingsSource(settings_cls, path)
        return sources["init_settings"], sources["env_settings"], file_source

    def topic(self, name: InputKind | OutputKind) -> str:
        """Return the full name of one of hybridrec's topics, such as `hybridrec.purchases`."""
        return f"{self.name}.{name}"

    def get_group_id(self, kind: InputKind) -> str:
        """Return the id of the consumer group that reads events of `kind`."""
        return f"{self.name}-{kind}"

    def get_input_topics(self, kind: InputKind) -> list[str]:
        """Return the topics that carry events of `kind`: hybridrec's topic first, then the source topics."""
        source_topics = (source.topic for source in self.sources if source.kind == kind)
        return [self.topic(kind), *dict.fromkeys(source_topics)]

    @property
    def publisher_id_prefix(self) -> str:
        """The prefix of every transactional id."""
        return f"{self.name}-publisher-"

    @property
    def store_settings(self) -> Settings:
        """Only the settings that open the store. The others, secrets included, are at their defaults."""
        return Settings.model_construct(redis=self.redis, name=self.name, shards=self.shards)

    @property
    def options(self) -> Options:
        """The training options among these settings. Those left at their defaults stay unset."""
        names = Options.model_fields.keys() & self.model_fields_set
        return Options(**{name: getattr(self, name) for name in names})

    @property
    def environment(self) -> dict[str, str]:
        """The variables that give another process these settings, secrets included."""
        return {
            f"HYBRIDREC_{name.upper()}": _format_value(value) for name, value in self if value is not None
        }

    @property
    def redis_url(self) -> RedisUrl:
        """The parts of the `redis` setting, secrets included."""
        return parse_redis_url(self.redis.get_secret_value())

    @property
    def redis_address(self) -> str:
        """Redis's hosts and ports, without credentials."""
        return self.redis_url.hosts_text

    @property
    def url(self) -> str:
        """The base URL of a worker with these settings."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.http_host, self.http_host)
        bracketed_host = f"[{host}]" if ":" in host else host
        return f"http://{bracketed_host}:{self.http_port}"


def load_settings(overrides: dict[str, Any]) -> Settings:
    """Return the settings from `overrides`, the environment and the settings file, in that precedence.

    Raises:
        Problem: Names each invalid setting, but never its value, which may be a secret.
    """
    try:
        return Settings(**overrides)
    except ValidationError as error:
        messages = [
            f"{'.'.join(map(str, detail['loc'])) or 'settings'}: {detail['msg']}" for detail in error.errors()
        ]
        raise Problem("; ".join(messages).replace("Value error, ", "")) from None
    except (ValueError, OSError) as error:
        raise Problem(f"cannot read the settings file: {error}") from error


def format_default(name: str) -> str:
    """Return the default of the setting `name` as a flag's value, or "" if it has no fixed default."""
    field = Settings.model_fields[name]
    return "" if field.default_factory or field.default in (None, (), {}) else _format_value(field.default)


def _format_value(value: Any) -> str:
    """Return a setting's `value` as the text that a flag or a variable takes. A secret is revealed."""
    if isinstance(value, SecretStr):
        return value.get_secret_value()
    if value and isinstance(value, tuple) and all(isinstance(element, str) for element in value):
        return ",".join(value)
    return str(value) if isinstance(value, str | Path) else to_json(value).decode()
