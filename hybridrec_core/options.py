"""Training options. Importing this module loads no numerical library."""

import os
from typing import Annotated, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, field_validator
from Stemmer import algorithms

DEFAULT_EXPLORATION_SHARE = 0.1

ModelKind = Literal["hybrid", "relevance", "plsi"]
Smoothing = Literal["multinomial", "tying", "groups"]


def _parse_comma_separated(value: object) -> object:
    """Split a string such as `a,b`, `[a, b]` or `none` into a list; return any other `value` as it is."""
    if not isinstance(value, str):
        return value
    elements = [element.strip() for element in value.strip("[]").split(",")]
    return [element for element in elements if element not in ("", "none")]


CommaSeparated = BeforeValidator(_parse_comma_separated)


class Options(BaseModel):
    """The same shop and options give the same model."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    model: ModelKind = "hybrid"
    """The learned blend, or one paper's model alone."""
    tastes: int = Field(default=64, ge=1, le=4096)
    """How many tastes (the papers' latent topics) to learn."""
    sweeps: int | None = Field(default=None, ge=1)
    """Gibbs sweeps in all, over every chain (default 270); for plsi, EM steps (default 60)."""
    threads: int = Field(default_factory=lambda: min(os.cpu_count() or 1, 4), ge=1, le=64)
    """Threads to train and to rank on: by default one a core, up to four."""
    seed: int = Field(default=0, ge=0)
    """The seed of every random choice."""
    language: str = "english"
    """Whose word endings to strip from tags and titles in the Latin script."""
    priors: Literal["sparse", "paper"] = "sparse"
    """`paper` gives the relevance model as printed: every prior one, and no screen for junk."""
    smoothing: Annotated[tuple[Smoothing, ...], CommaSeparated] = ("tying", "groups")
    """The smoothings of continuous pLSI: any of multinomial, tying and groups, or none."""
    gaussians: int | None = Field(default=None, ge=1, le=256)
    """Gaussians in each taste's mixture: by default 32 when tied, else 1."""
    tempering: float = Field(default=0.85, gt=0, le=1)
    """The power of the E-step's posterior; 1 is plain EM."""
    feature_power: float = Field(default=0.1, gt=0, le=1)
    """The power of p(features | taste); 1 is the paper's."""

    @property
    def identity(self) -> str:
        """The options that determine a model, as JSON. A warm start requires equal identities."""
        return self.model_dump_json(include=Options.model_fields.keys() - {"threads"})

    @field_validator("language")
    @classmethod
    def _validate_language(cls, language: str) -> str:
        if language not in algorithms():
            raise ValueError(f"must be one of {', '.join(algorithms())}")
        return language
