"""The rounded weights of a Python model, which every backend packs for its own kernels."""

from torch import nn

from workbench.core.recipe import GPTQ
from workbench.recipes.calibration import batches_for
from workbench.recipes.fitting import RoundedWeights
from workbench.recipes.plan import Plan
from workbench.recipes.torch_source import TorchSource


def rounded_weights(plan: Plan) -> RoundedWeights:
    """Round the weights that the user's model has, whatever the plan's device and type are.

    The layers have their names in that model. Where the plan wraps it, `plan.original_name` gives those.
    """
    plan = plan.whole
    is_fitted = plan.recipe.method == GPTQ
    source = TorchSource(unrounded_module(plan, will_run=is_fitted), plan.model.call, plan.device)
    plan.recipe.require_layers((name for layer in source.layers for name in layer.names), plan.model.name)
    return RoundedWeights(source, plan.recipe, plan.identity, batches_for(plan) if is_fitted else ())


def unrounded_module(plan: Plan, *, will_run: bool) -> nn.Module:
    """Return the user's own module if it is only to be read, and otherwise a copy.

    A small copy runs in fp32. A large one keeps its checkpoint's type, which takes half of the memory.
    """
    own = getattr(plan.model, "source", None)
    if not will_run and isinstance(own, nn.Module) and plan.model.is_large:
        return own
    module = plan.model.module()
    return module if plan.model.is_large else module.float()
