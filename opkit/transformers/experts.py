"""`experts_implementation="opkit"`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, _default_apply_gate

from ..backends.common.errors import ArgumentError
from ..ops.grouped.gates import CLAMPED
from ..torch.expert_layer import Gate, layer
from ..util import patches

# By the name of a module's class. A subclass may compute anything, so it does not count.
_ACTIVATIONS = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
    "ReLU": "relu",
}
_FUNCTIONS = {nn.functional.silu: "silu", nn.functional.gelu: "gelu", nn.functional.relu: "relu"}


def _refuse(module: nn.Module, form: str) -> NoReturn:
    raise ArgumentError(
        f'experts_implementation="opkit" cannot run {type(module).__name__}, which has {form}; '
        'use "grouped_mm" or "eager"'
    )


def _gate_of(module: Any) -> Gate:
    if not module.has_gate:
        _refuse(module, "no gate (has_gate=False)")
    if getattr(module, "has_post_expert_norm", False):
        _refuse(module, "a norm after each expert (has_post_expert_norm)")
    replaced, apply_gate = "_apply_gate" in module.__dict__, type(module)._apply_gate
    if not replaced and apply_gate.__module__ == "transformers.models.gpt_oss.modeling_gpt_oss":
        return Gate(CLAMPED, True, (float(module.alpha), float(module.limit)))
    if replaced or apply_gate is not _default_apply_gate:
        _refuse(module, "a gate of its own (_apply_gate)")
    if not module.is_concatenated:
        _refuse(module, "interleaved gate and up (is_concatenated=False) without gpt-oss's gate")
    for function, name in _FUNCTIONS.items():
        if module.act_fn is function:
            return Gate(name)
    if type(module.act_fn) is nn.GELU:
        return Gate("gelu" if module.act_fn.approximate == "none" else "gelu_tanh")
    if (name := type(module.act_fn).__name__) not in _ACTIVATIONS:
        _refuse(module, f"the activation {getattr(module.act_fn, '__name__', name)}")
    return Gate(_ACTIVATIONS[name])


def forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    gate, gate_up, down = _gate_of(self), self.gate_up_proj, self.down_proj
    if self.is_transposed:
        gate_up, down = gate_up.mT, down.mT
    biases = (self.gate_up_proj_bias, self.down_proj_bias) if self.has_bias else (None, None)
    result = layer(gate, hidden_states, gate_up, down, top_k_index, top_k_weights, *biases)
    return result.to(hidden_states.dtype)


def _choose(original: Callable[..., Any], model: Any, requested_experts: str | None) -> Any:
    """transformers would accept the name for any model, and run the model's own code."""
    if requested_experts == "opkit" and not model._can_set_experts_implementation():
        settings = vars(model.config).items()
        if any(value and "expert" in key and key[0] != "_" for key, value in settings):
            raise ArgumentError(
                f'experts_implementation="opkit" cannot run {type(model).__name__}, whose experts '
                "do not use transformers' experts interface"
            )
    return original(model, requested_experts)


def register() -> None:
    patches.wrap(PreTrainedModel, "get_correct_experts_implementation", _choose)
    ALL_EXPERTS_FUNCTIONS.register("opkit", forward)
