"""What a comparison found. The field names are the stored format: raise FORMAT if one changes meaning."""

from dataclasses import dataclass

from ..system import System

FORMAT = 1


@dataclass(frozen=True)
class Group:
    """The layers of one kind that were treated alike. Skipped ones have no backend."""

    kind: str
    backend: str
    reason: str
    paths: list[str]


@dataclass(frozen=True)
class Job:
    """The batch that is checked and timed."""

    name: str
    """full, padded, packed, lora or qlora."""
    task: str
    """causal LM, masked LM, seq2seq or embedding."""
    batch: int
    length: int
    lengths: list[list[int]]
    """Of each row's sequences."""
    real_share: float
    """Of the positions. The others are padding."""
    unpad: bool
    optimizer: bool


@dataclass(frozen=True)
class Check:
    """Relative distances from the untouched model in fp32."""

    distance: float
    eager_distance: float | None
    """None in fp32, where eager is the reference."""
    limit: float
    agrees: bool


@dataclass(frozen=True)
class Result:
    """One contender in one phase."""

    seconds: float
    tokens_per_second: float
    """Without the padding."""
    speedup: float
    """Over eager: the median of the rounds' ratios."""
    speedup_interval: tuple[float, float]
    peak_bytes: int | None
    """With the weights, and any optimizer's state."""


@dataclass(frozen=True)
class Phase:
    speedup: float
    """Polykernel's."""
    rounds: int
    results: dict[str, Result]
    failures: dict[str, str]


@dataclass(frozen=True)
class Training(Phase):
    batch: int
    length: int


@dataclass(frozen=True)
class Decoding(Phase):
    prompt_length: int
    tokens: int
    matching_tokens: int
    """How many came before the first that differs from eager's."""
    same_tokens: bool


@dataclass(frozen=True)
class Comparison:
    """The checks and phases that the task lacks are None."""

    format: int
    agrees: bool
    system: System
    model: str
    base_model: str | None
    """If `model` is an adapter."""
    architecture: str
    parameters: int
    random_weights: bool
    dtype: str
    backends: list[str]
    replaced: list[Group]
    skipped: list[Group]
    job: Job
    loss: Check | None = None
    gradients: Check | None = None
    embeddings: Check | None = None
    train: Training | None = None
    forward: Phase | None = None
    decode: Decoding | None = None
