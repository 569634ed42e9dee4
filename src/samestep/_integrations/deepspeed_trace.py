"""What decides ZeRO 3's all-gathers: the parameters that are gathered now, and its trace of the modules' order.

A replacement must issue the same collectives as its peers. So it gets the trace, from which ZeRO 3 prefetches. It can't
get gathered parameters, so every rank frees those between marked calls.
"""

import pickle
import sys
import zlib
from collections import deque
from typing import Any

from samestep._integrations.deepspeed_limits import COORDINATOR_PREFIX


class _PrivateFields:
    """The coordinator's fields, without the prefix that Python gives them."""

    def __init__(self, coordinator: Any) -> None:
        vars(self)["coordinator"] = coordinator

    def __getattr__(self, name: str) -> Any:
        return getattr(self.coordinator, COORDINATOR_PREFIX + name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.coordinator, COORDINATOR_PREFIX + name, value)


class ModuleTrace:
    def __init__(self, coordinator: Any, model: Any) -> None:
        self._fields: Any = _PrivateFields(coordinator)
        self._model = model
        self._modules = {module.ds_id: module for module in model.modules() if "ds_id" in vars(module)}
        # Another engine on the same model, as for Lightning's test(), would give the modules new numbers.
        self._numbers = {id(module): number for number, module in self._modules.items()}
        self._params = {param.ds_id: param for param in model.parameters()}
        self._packed = b""
        self._packed_order: object = None
        self._packed_sizes: tuple[Any, ...] = ()

    def capture(self) -> tuple[Any, ...]:
        fields = self._fields
        return self._pack(), fields.step_id, len(fields.param_queue or ()), fields.n_available_params

    def _pack(self) -> bytes:
        """Only when it has changed: a complete trace stays as it is, and the rest only grows."""
        fields = self._fields
        sizes = fields.trace_mode, len(fields.submodule_order), len(fields.params_to_release_cache)
        if fields.submodule_order is not self._packed_order or sizes != self._packed_sizes:
            self._packed_order = fields.submodule_order
            self._packed_sizes = sizes
            self._packed = zlib.compress(pickle.dumps(self._describe()), 1)
        return self._packed

    def _describe(self) -> dict[str, Any]:
        """Checkpoints store these keys."""
        fields = self._fields
        return {
            "mode": fields.trace_mode.name,
            "modules": [self._numbers[id(module)] for module in fields.submodule_order],
            "params": [(entry.param.ds_id, entry.step_id_last_used_at) for entry in fields.param_order],
            "fetches": {number: list(steps) for number, steps in fields.step_id_module_fetched_for.items()},
            "releases": fields.params_to_release_cache,
            # Those that a module uses and does not own. ZeRO 3 finds them as it meets them.
            "borrowed": {
                number: [param.ds_id for param in module._external_params.values()]
                for number, module in self._modules.items()
                if getattr(module, "_external_params", None)
            },
        }

    def restore(self, state: tuple[Any, ...]) -> None:
        fields = self._fields
        packed, fields.step_id, queued, fields.n_available_params = state
        if packed != self._pack():
            self._unpack(pickle.loads(zlib.decompress(packed)))
        taken = len(fields.param_order) - queued
        fields.param_queue = deque(fields.param_order[taken:])
        fields.most_recent_step_id_param_fetched_for.clear()
        for entry in fields.param_order[:taken]:
            fields.most_recent_step_id_param_fetched_for[entry.param] = entry.step_id_last_used_at

    def _unpack(self, trace: dict[str, Any]) -> None:
        fields = self._fields
        fields.coordinator._clear_trace_structures()
        fields.trace_mode = type(fields.trace_mode)[trace["mode"]]
        fields.submodule_order = [self._modules[number] for number in trace["modules"]]
        fields.param_order = [fields.ParamInTrace(self._params[number], step) for number, step in trace["params"]]
        fields.step_id_module_fetched_for.update({number: deque(steps) for number, steps in trace["fetches"].items()})
        fields.params_to_release_cache.update(trace["releases"])
        for number, module in self._modules.items():
            borrowed = [self._params[param] for param in trace["borrowed"].get(number, ())]
            if hasattr(module, "_external_params"):
                module._external_params.clear()
                module._external_params.update({id(param): param for param in borrowed})

    def free_gathered(self) -> None:
        """But not those of a `GatheredParameters` block that the script is in."""
        zero = sys.modules["deepspeed.runtime.zero.partition_parameters"]
        in_flight = self._model.ds_inflight_param_registry
        for param in list(in_flight):
            in_flight[param].wait()
            del in_flight[param]
        for param in self._params.values():
            is_gathered = param.ds_status is not zero.ZeroParamStatus.NOT_AVAILABLE
            if is_gathered and not getattr(param, zero.DS_Z3_GATHERED_PARAM_CONTEXT_DEPTH_ATTR, 0):
                param.ds_active_sub_modules.clear()
                zero.free_param(param)

    def forget_unfinished_pass(self) -> None:
        """After an exception in a forward or backward pass."""
        offload = sys.modules["deepspeed.runtime.zero.parameter_offload"]
        stack = offload.FWD_MODULE_STACK
        own = {id(module) for module in self._modules.values()}
        stack[:] = [*(module for module in stack if id(module) not in own), self._model]
        self._fields.active_backward_submodules.clear()
        for module in self._model.modules():
            getattr(module, "ds_recompute_parameters", set()).clear()
            if isinstance(module._parameters, offload.ZeROOrderedDict):
                module._parameters._in_forward = False
