"""Decoding with a file that takes past keys and values and returns longer ones, on any backend that runs it."""

from dataclasses import replace
from pathlib import Path

import torch

from workbench.backends.decoding.decoder import Decoder
from workbench.backends.decoding.decoding_step import Tensors
from workbench.backends.engines.engine import Engine
from workbench.backends.engines.profiling import KernelTime, MakeCall
from workbench.backends.engines.serving import Serving
from workbench.core.errors import Unsupported
from workbench.core.precisions import dtype_name
from workbench.core.signature import Inputs
from workbench.loaders.past_layout import IDS, LOGITS, MASK, PastLayout
from workbench.recipes.plan import Plan
from workbench.reports.ran_as import RanAs

_FOLLOW = '''

def follow(step, prompt, tokens, memory):
    """The logits of each step, when it is `tokens` that are chosen."""
    feed = {name: np.zeros(shape, dtype) for name, (shape, dtype) in SETTINGS["runtime"]["first_inputs"].items()}
    start, prompt = 0, prompt.astype(np.int64)
    parts = np.split(prompt, prompt.shape[1], 1) if SETTINGS["runtime"]["one_token"] else [prompt]
    for number, ids in enumerate([*parts, *(np.int64([[token]]) for token in tokens[:-1])]):
        places = np.arange(start, start + ids.shape[1])
        known = {"input_ids": ids, "attention_mask": np.ones((1, places[-1] + 1)), "position_ids": places[None]}
        known |= {"cache_position": places, "use_cache_branch": start > 0, "num_logits_to_keep": 1}
        for name in known.keys() & feed.keys():
            feed[name] = np.array(known[name], feed[name].dtype, ndmin=feed[name].ndim)
        outputs = dict(zip(SETTINGS["runtime"]["outputs"], step(list(feed.values()))))
        feed |= {name: outputs[name.replace("past_key_values", "present")] for name in feed if name.startswith("past")}
        start += ids.shape[1]
        if number >= len(parts) - 1:
            yield outputs["logits"][0, -1]
'''


def step_plan(plan: Plan) -> Plan:
    """Return the plan that builds the file like any other. Its inputs and its calibration are calls of the file."""
    layout = plan.model.past
    assert layout

    def call(rows: int, length: int, past: int) -> Inputs:
        rows, length = layout.fixed_size(0) or rows, layout.fixed_size(1) or length
        ids, mask = torch.ones(rows, length, dtype=torch.long), torch.ones(rows, past + length, dtype=torch.long)
        return layout.call(ids, mask, layout.empty_past(rows, past))

    calibration = plan.calibration and [layout.first_call(x[IDS], x[MASK]) for x in plan.calibration]
    return replace(plan, inputs=[call(2, 2, 3), call(3, 4, 5)], calibration=calibration, decoding=False)


class PastDecoder(Decoder):
    """The outputs of each step are the next one's inputs, and stay on the engine's device."""

    def __init__(self, engine: Engine, layout: PastLayout) -> None:
        super().__init__(engine.plan)
        self.engine, self.layout, self.on_torch_threads = engine, layout, engine.on_torch_threads
        self._present, self.file_format = layout.present, engine.file_format
        self._mask = torch.empty(0)
        self._past: Tensors = []

    def start(self, mask: torch.Tensor, memory: Tensors) -> None:
        if (rows := self.layout.fixed_size(0)) not in (None, len(mask)):
            raise Unsupported(f"the file takes only batches of {rows}, and these prompts need one of {len(mask)}")
        self._mask, self._past = mask.to(self.device), self.layout.empty_past(len(mask))

    def step(self, ids: torch.Tensor, offset: int, keep: int = 1) -> torch.Tensor:
        if not self.layout.takes_one_token:
            return self._run(ids, offset, keep)
        logits = [self._run(token, offset + place, 1) for place, token in enumerate(ids.split(1, 1))]
        return torch.cat(logits[-keep:], 1)

    def _run(self, ids: torch.Tensor, offset: int, keep: int) -> torch.Tensor:
        past = self._past
        if past[0].shape[2] > offset:  # A timing goes back to an earlier step.
            past = [tensor[:, :, :offset] for tensor in past]
        outputs = self.engine(**self.layout.call(ids, self._mask[:, : offset + ids.shape[1]], past, keep))
        self._past = [outputs[name] for name in self._present]
        return outputs[LOGITS][:, -keep:]

    def cache_entries(self, start: int, stop: int) -> Tensors:
        """A file that keeps only a window of its past has no fixed place for each position."""
        is_whole = all(tensor.shape[2] >= stop for tensor in self._past)
        return [tensor[:, :, start:stop].clone() for tensor in self._past] if is_whole else []

    def observe(self) -> RanAs:
        return self.engine.ran_as

    def simulation(self) -> Decoder | None:
        simulated = self.engine.simulation()
        return PastDecoder(simulated, self.layout) if simulated else None

    def simulated_as(self, real: RanAs, precision: str) -> RanAs:
        return self.engine.simulated_as(real, precision)

    def weight_bytes(self) -> int | None:
        return self.engine.weight_bytes()

    def save(self, path: Path) -> None:
        self.engine.write(path)

    def serving(self) -> Serving:
        step, first = self.engine.serving(), self.layout.first_call(torch.ones(1, 1, dtype=torch.long))
        inputs = {name: (list(x.shape), dtype_name(x.dtype)) for name, x in first.items()}
        settings = {
            "first_inputs": inputs,
            "outputs": list(self.layout.outputs),
            "one_token": self.layout.takes_one_token,
        }
        return Serving(step.packages, step.settings | settings, step.code + _FOLLOW)

    def unsaved_settings(self) -> list[str]:
        return self.engine.unsaved_settings()

    def kernel_times(self, make_call: MakeCall, calls: int) -> list[KernelTime]:
        return self.engine.kernel_times(make_call, calls)
