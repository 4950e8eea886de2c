"""What a result of decoding holds beside its metrics."""

from dataclasses import dataclass, field


@dataclass
class Continuation:
    prompt: str
    reference: list[str]  # the text of each of its tokens
    kl: list[float]  # at each of those tokens
    own: list[str]  # what this engine wrote when it was left to itself
    shared: int  # how many tokens the two have in common before they part


@dataclass
class Decoding:
    batch_size: int  # of the timed steps
    first_token_ms: float | None = None
    continuations: list[Continuation] = field(default_factory=list)
