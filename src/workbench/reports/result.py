"""The answer for one backend at one precision."""

import statistics
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from workbench.core import late
from workbench.core.codes import Code, Note, code_of
from workbench.core.precisions import FP32
from workbench.core.recipe import FP32_WITH_OUTPUTS, Recipe
from workbench.reports import latency
from workbench.reports.decoding import Decoding
from workbench.reports.latency import BUSY, MachineLoad, Turns
from workbench.reports.metric import Metric
from workbench.reports.ran_as import RanAs
from workbench.reports.wording import figure, qualified

FIGURES = ("max_error", "relative_error", "sqnr_db", "cosine", "allowance", "rms_allowance")  # floats, or None
_PLAIN = Recipe(FP32.name)  # stands for a recipe that is not given


def _unsaved(**default: Any) -> Any:
    return field(**default, compare=False, metadata={"saved": False})


@dataclass(repr=False, kw_only=True)
class Figures:
    """How the outputs of a trial compare with the reference's."""

    max_error: float | None = None  # absolute
    relative_error: float | None = None  # over the output's scale
    sqnr_db: float | None = None
    cosine: float | None = None
    top1_changed: int | None = None
    worst_input: int = 0  # 0 is `inputs`, 1 is the first of `more_inputs` that ran
    worst_output: str = ""
    allowance: float | None = None  # absolute, for that input and output
    rms_allowance: float | None = None  # the same for the root mean square error, where SQNR decides
    metrics: dict[str, Metric] = field(default_factory=dict)  # the one that decided comes first
    class_losses: list[dict[str, Any]] = field(default_factory=list)  # worst first
    changed_items: list[dict[str, Any]] = field(default_factory=list)  # worst first
    points: dict[str, list[float]] = field(default_factory=dict)  # some of a regression's answers, and their labels
    decoding: Decoding | None = None  # if it was given prompts
    drift: list[float] = field(default_factory=list)  # with feedback, each call's error over the output's scale
    all_outputs: list[Any] = _unsaved(default_factory=list)  # for each input
    references: list[Any] = _unsaved(default_factory=list)
    input_labels: list[str] = field(default_factory=list)
    copied: list[str] | None = None  # the inputs that the engine copies; it reads the others in place
    focus: Any = _unsaved(default=None)  # what was judged of the worst input's outputs
    worst_batches: list[int] = _unsaved(default_factory=list)  # their positions in the dataset

    @property
    def outputs(self) -> Any:
        """The outputs for `inputs`, on the CPU and nested as the model returns them."""
        return self.all_outputs[0] if self.all_outputs else None

    @property
    def texts(self) -> list[str]:
        """The engine's own continuation of each prompt."""
        return ["".join(x.own) for x in self.decoding.continuations] if self.decoding else []

    @property
    def reference_texts(self) -> list[str]:
        return ["".join(x.reference) for x in self.decoding.continuations] if self.decoding else []

    @property
    def metric(self) -> Metric | None:
        """The metric that decided the status."""
        return next(iter(self.metrics.values()), None)


@dataclass(repr=False)
class Result(Figures):
    backend: str
    precision: str
    status: str
    reason: str = ""
    notes: list[str] = field(default_factory=list)
    ran_as: RanAs | None = None
    code: str = ""  # what kind of reason it is: a `Code`
    is_reference: bool = False
    recipe: Recipe = _PLAIN  # how it was built; by default, the preset of its precision
    is_repair: bool = False  # its recipe is what `repair` made of that preset
    samples_ms: list[float] = field(default_factory=list)  # of a call, or of a decoding step
    conditions: MachineLoad | None = None  # during the timing
    turns: Turns | None = None  # if the gate timed it in turns with another version
    size_mb: float | None = None  # of the engine's weights
    build_s: float | None = None
    from_cache: bool = False
    peak_memory_mb: float | None = None
    hardware: str = ""
    threads: int | None = None
    host: str = ""
    log: str = ""
    crashed: bool = _unsaved(default=False)  # its worker was lost, rather than raising
    is_fresh: bool = _unsaved(default=False)  # it was judged in this process, and not read from a report

    def __post_init__(self) -> None:
        if self.recipe is _PLAIN:
            self.recipe = Recipe.preset(self.precision)

    @property
    def latency_ms(self) -> float | None:
        return statistics.median(self.samples_ms) if self.samples_ms else None

    @property
    def spread_ms(self) -> float | None:
        """The interquartile range of the samples."""
        return float(np.subtract(*np.percentile(self.samples_ms, [75, 25]))) if self.samples_ms else None

    @property
    def tokens_per_s(self) -> float | None:
        """The tokens that the whole batch generates in a second, after its first token."""
        return 1e3 * self.decoding.batch_size / self.latency_ms if self.decoding and self.latency_ms else None

    @property
    def first_token_ms(self) -> float | None:
        return self.decoding.first_token_ms if self.decoding else None

    @property
    def speed(self) -> str:
        if self.tokens_per_s:
            return f"{figure(self.tokens_per_s)} tokens/s"
        return f"{figure(self.latency_ms)} ms" if self.samples_ms else ""

    @property
    def kept_in_fp32(self) -> list[str]:
        """The layers or patterns that its recipe keeps in fp32."""
        return [layer for layer, name in self.recipe.layers.items() if name in (FP32.name, FP32_WITH_OUTPUTS)]

    @property
    def raised_to_8_bits(self) -> list[str]:
        """The layers or patterns that its recipe gives 8 bits among 4-bit weights."""
        return [layer for layer, name in self.recipe.layers.items() if name == self.recipe.target.wider]

    @property
    def repaired_layers(self) -> list[str]:
        return self.kept_in_fp32 + self.raised_to_8_bits if self.is_repair else []

    @property
    def caveat(self) -> str:
        """Any way in which the run fell short of the request, and any doubt about the metric."""
        by_metric = self.status == "agrees" or self.code in (Code.METRIC_DROP, Code.TOO_FEW_ITEMS)
        unsettled = self.metric and by_metric and self.metric.caveat
        return "; ".join(x for x in (self.ran_as and self.ran_as.caveat, unsettled) if x)

    @property
    def label(self) -> str:
        """The status, with whatever qualifies it."""
        remark = self.caveat or ("the reference itself" if self.is_reference and self.status == "agrees" else "")
        return qualified(self.status, remark)

    @property
    def variant(self) -> str:
        return f"{self.precision} repaired" if self.is_repair and self.recipe.layers else self.recipe.name

    @property
    def name(self) -> str:
        return f"{self.backend} {self.variant}"

    def __repr__(self) -> str:
        figures = []
        if self.metric and not self.reason:  # A reason states the metric itself.
            figures.append(str(self.metric))
        if not self.metric and self.max_error is not None:
            figures.append(f"max error {self.max_error:.2g}")
        if self.samples_ms:
            figures.append(self.speed)
        return "; ".join(filter(None, [f"{self.name}: {self.label}", ", ".join(figures), self.reason]))

    def changed(self) -> Any:
        """Return a frame of the items whose answer changed, worst first."""
        import pandas as pd

        from workbench.reports.frames import or_words

        frame = pd.DataFrame(self.changed_items, columns=None if self.changed_items else ["item", "input", "loss"])
        meaning = (
            "No answer changed." if self.metric else "No answers were compared, since no task's metric was scored."
        )
        return or_words(frame.drop(columns="drawing", errors="ignore"), meaning)

    def plot(self) -> Any:
        """Draw the outputs and their errors, a regression's answers against its labels, or the KL, or the drift."""
        return late.result_figure(self)

    def side_by_side(self) -> Any:
        """Show the answers that changed beside the reference's. For prompts, each token is shaded by its divergence."""
        from IPython.display import HTML

        return HTML(late.continuations_html(self) if self.decoding else late.changed_html(self) or "No answer changed.")

    def set_timing(self, samples_ms: list[float], conditions: MachineLoad | None = None) -> None:
        self.samples_ms, self.conditions = latency.thinned(samples_ms), conditions
        self.notes = [note for note in self.notes if code_of(note) != Code.NOISY_TIMING]
        if conditions and conditions.waiting > BUSY:
            busy = "The CPU was busy with other programs, so this time is too high."
            self.notes.append(Note(busy, Code.NOISY_TIMING))
        elif samples_ms and not latency.is_tight(samples_ms, 0.2):
            noisy = "The timing was noisy: its median is uncertain by more than 10%."
            self.notes.append(Note(noisy, Code.NOISY_TIMING))
