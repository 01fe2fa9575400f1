"""Calls into torch, by the dotted name that they resolve to."""

from __future__ import annotations

from collections.abc import Callable

from gradlint.record.cut_kinds import CutKind
from gradlint.record.facts import OPERATIONS, TORCH
from gradlint.static import attributes, branches, calls, containers, graph, modules, opaque, tensors, training, writes
from gradlint.static.python.values import (
    FALSE,
    NONE,
    TRUE,
    Arguments,
    Bound,
    Constant,
    Dictionary,
    External,
    FunctionValue,
    Instance,
    Sequence,
    Unknown,
    Value,
    is_true,
    options,
    text_of,
)
from gradlint.static.run import NoGradRegion, Run
from gradlint.static.values import GradMode, Kind, ModuleValue, Op, Stage, Tensor

# They give back the model or function that they are given, as far as gradient goes.
_WRAPPERS = frozenset(
    {
        "DataParallel", "DistributedDataParallel", "FullyShardedDataParallel", "checkpoint_wrapper", "compile",
        "convert_sync_batchnorm", "fully_shard", "orthogonal", "script", "spectral_norm", "trace", "weight_norm",
    }
)  # fmt: skip
_WITHOUT_GRAPH = ("torch.cuda.", "torch.backends.", "torch.utils.data.", "torch.amp.", "torch.onnx.", "torch.hub.")
_NO_EFFECT = frozenset(
    {
        "autocast", "broadcast", "is_grad_enabled", "is_tensor", "load", "manual_seed", "save", "Generator", "Size",
        "finfo", "iinfo", "all_reduce", "get_world_size", "get_rank", "is_initialized", "is_available",
    }
)  # fmt: skip
_NEVER_IN_EAGER_MODE = frozenset({"is_scripting", "is_tracing", "is_compiling"})


def call(run: Run, path: str, call: Arguments) -> Value:
    package, _, name = path.rpartition(".")
    first = call.get(0, "module", "model", "input", "tensor")
    if name in _SPECIAL:
        return _SPECIAL[name](run, call)
    if name in _WRAPPERS and first is not None and type(first) is not Tensor:
        return first
    if "lr_scheduler" in path:
        return Unknown() if "()" in path else External(path + "()")
    if package.startswith("torch.optim") and (name in TORCH["optimizers"] or package == "torch.optim"):
        return training.build(run, name, call.get(0, "params") or Unknown(), call.site)
    if name == "from_pretrained" and package.startswith("torch.nn"):
        return modules.pretrained_embedding(run, call)
    if name == "is_grad_enabled" and (run.region is not None or run.trace.whole_program):
        return TRUE if run.region is None else FALSE
    if name in _NEVER_IN_EAGER_MODE:
        return FALSE
    if name in _NO_EFFECT or (path.startswith(_WITHOUT_GRAPH) and name not in OPERATIONS):
        return Unknown()
    if package == "torch.nn.init":
        if type(first) is Tensor and name in ("constant_", "dirac_", "eye_", "ones_"):
            writes.fix_values(run, first.alias)
        return first or NONE
    if package.startswith("torch.distributions") and name[:1].isupper():
        return _distribution(run, name, call)
    if package.startswith("torch.nn") and modules.is_layer(name):
        return modules.new_layer(run, name, call)
    if package.startswith("torch.distributed") and ".nn" not in package and name.startswith("all_gather"):
        return _all_gather(run, call)
    if name.startswith(("pack_", "pad_packed")):
        return graph.derive(run, Op.PACKED, graph.operands(run, call.values), call.site, Kind.MAYBE)
    if name.startswith("_foreach_") and name.endswith("_") and first is not None:
        for target in containers.items(run, first, call.site).values:
            tensors.operation(run, name.removeprefix("_foreach_"), call.shifted(1, target))
        return NONE
    is_class = name[:1].isupper() and name not in OPERATIONS and not name.endswith("Tensor")
    if is_class or any(type(value) in (Instance, ModuleValue, FunctionValue, Bound) for value in call.values):
        return opaque.call_function(run, name, call)
    if name.endswith("Tensor") and name not in OPERATIONS:
        return tensors.operation(run, "long", call)
    return tensors.operation(run, name, call)


def _distribution(run: Run, name: str, call: Arguments) -> Value:
    nodes = graph.operands(run, call.values)
    inner = next((node.op for node in nodes if node.kind is Kind.DISTRIBUTION), Op.DISTRIBUTION)
    op = Op.REPARAMETERISED if name in TORCH["reparameterised"] else inner
    return graph.derive(run, op, nodes, call.site, Kind.DISTRIBUTION)


def _all_gather(run: Run, call: Arguments) -> Value:
    target = call.get(0, "tensor_list", "output_tensor") or NONE
    source = graph.node_of(run, call.get(1, "tensor", "input_tensor") or NONE)
    gathered = graph.cut(run, CutKind.DISCRETE, "dist.all_gather", source, call.site)
    if type(target) is Sequence:
        containers.replace(run, target, (gathered,), False)
    elif type(target) is Tensor:
        target.now = gathered
    return NONE


def _parameter(run: Run, call: Arguments) -> Value:
    data, flag = call.get(0, "data") or NONE, call.get(1, "requires_grad") or (Unknown() if call.loose else TRUE)
    return writes.wrap(run, "parameter", "nn.Parameter(...)", data, flag, call.site)


def _variable(run: Run, call: Arguments) -> Value:
    data, flag = call.get(0, "data") or NONE, call.get(1, "requires_grad") or FALSE
    return writes.wrap(run, "bare", "Variable(...)", data, flag, call.site)


def _grad_mode(enabled: bool | None, inverted: bool = False) -> Callable[[Run, Arguments], Value]:
    def make(run: Run, call: Arguments) -> Value:
        argument = call.get(0, "mode")
        if type(argument) is FunctionValue:
            return calls.with_grad_mode(argument, GradMode(bool(enabled), call.site))
        if argument is None:
            return GradMode(bool(enabled), call.site)
        flag = branches.truth(run, argument)
        mode = GradMode(flag is None or flag is not inverted, call.site)
        if enabled is None and call.discarded:
            run.region = None if mode.enabled else NoGradRegion(call.site, run.frame)
        return mode

    return make


def _backward(run: Run, call: Arguments) -> Value:
    for loss in graph.operands(run, [call.get(0, "tensors") or NONE]):
        training.backward(run, loss, call)
    return NONE


def _grad(run: Run, call: Arguments) -> Value:
    first = call.get(0, "outputs", "func")
    return (
        opaque.call_function(run, "grad", call) if type(first) in (FunctionValue, Bound) else training.grad(run, call)
    )


def _to_vector(run: Run, call: Arguments) -> Value:
    given = containers.consume(run, call.get(0, "parameters") or NONE, call.site)
    return graph.derive(run, Op.LINEAR, graph.operands(run, given.values), call.site)


def _from_vector(run: Run, call: Arguments) -> Value:
    target = 0
    for node in graph.operands(run, containers.consume(run, call.get(1, "parameters") or NONE, call.site).values):
        target |= node.alias
    source = graph.node_of(run, call.get(0, "vec") or NONE)
    writes.write(run, target, [source], CutKind.VECTOR_WRITE, "vector_to_parameters", call.site, keeps=False)
    return NONE


def _clip(run: Run, call: Arguments) -> Value:
    containers.consume(run, call.get(0, "parameters") or NONE, call.site)
    return Unknown()


def _functional_call(run: Run, call: Arguments) -> Value:
    model, given = call.get(0, "module") or Unknown(), call.get(2, "args")
    spread = given.items.values if type(given) is Sequence and given.kind == "tuple" else [given] if given else []
    keywords = call.get(3, "kwargs")
    named = keywords.slots if type(keywords) is Dictionary else {}
    inner = Arguments(list(spread), {key: value for key, value in named.items() if isinstance(key, str)}, call.site)
    # Which parameters are replaced is seldom known, so the model's own are left out of every verdict.
    for option in options(model):
        run.escape(modules.trainables_of(run, option))
    result = calls.call(run, model, inner)
    nodes = graph.operands(run, (result, call.get(1, "parameter_and_buffer_dicts") or NONE))
    combined = graph.derive(run, Op.OTHER, nodes, call.site, Kind.TENSOR if type(result) is Tensor else Kind.MAYBE)
    combined.stage = Stage.ELEMENTS
    return combined


def _checkpoint(run: Run, call: Arguments) -> Value:
    function, inner = call.get(0, "function") or Unknown(), call.shifted(1)
    inner.keywords = {k: v for k, v in call.keywords.items() if k not in ("use_reentrant", "preserve_rng_state")}
    reentrant = is_true(call.keywords.get("use_reentrant", TRUE)) and not call.loose
    known = all(
        type(value) is Constant or (type(value) is Tensor and value.kind is Kind.TENSOR) for value in inner.args
    )
    if run.region or not reentrant or not known or any(node.live for node in graph.operands(run, inner.args)):
        return calls.call(run, function, inner)
    run.region = region = NoGradRegion(call.site, run.frame, CutKind.CHECKPOINT, "reentrant checkpointing")
    try:
        return calls.call(run, function, inner)
    finally:
        run.region = None
        if region.cut is not None:
            region.cut.site = call.site


def _checkpoint_sequential(run: Run, call: Arguments) -> Value:
    """The last segment is run as it is. Where the cuts between the others fall makes no difference."""
    functions, segments = call.get(0, "functions") or Unknown(), call.get(1, "segments")
    layers, value = containers.items(run, functions, call.site), call.get(2, "input") or Unknown()
    count = segments.value if type(segments) is Constant else None
    if not layers.exact or type(count) is not int or not 0 < count <= len(layers.values):
        return opaque.call_function(run, "", call)
    size, reentrant = len(layers.values) // count, {"use_reentrant": call.get(3, "use_reentrant") or TRUE}
    for index, layer in enumerate(layers.values):
        if index < size * (count - 1):
            value = _checkpoint(run, Arguments([layer, value], reentrant, call.site, call.loose))
        else:
            value = calls.call(run, layer, call.having(value))
    return value


def _from_numpy(run: Run, call: Arguments) -> Value:
    return graph.derive(run, Op.LITERAL, graph.operands(run, call.args[:1]), call.site)


def _device(run: Run, call: Arguments) -> Value:
    return call.args[0] if len(call.args) == 1 and text_of(call.args[0]) is not None else Unknown()


def _parametrize(run: Run, call: Arguments) -> Value:
    module, name = call.get(0, "module"), text_of(call.get(1, "tensor_name"))
    if isinstance(module, Instance) and name is not None:
        attributes.store(
            run, module, f"parametrizations.{name}", call.get(2, "parametrization") or Unknown(), call.site
        )
        return module
    return opaque.call_function(run, "", call)


_SPECIAL: dict[str, Callable[[Run, Arguments], Value]] = {
    "Parameter": _parameter,
    "Variable": _variable,
    "no_grad": _grad_mode(False),
    "enable_grad": _grad_mode(True),
    "inference_mode": _grad_mode(False, inverted=True),
    "set_grad_enabled": _grad_mode(None),
    "backward": _backward,
    "grad": _grad,
    "parameters_to_vector": _to_vector,
    "vector_to_parameters": _from_vector,
    "clip_grad_norm": _clip,
    "clip_grad_norm_": _clip,
    "clip_grad_value_": _clip,
    "functional_call": _functional_call,
    "checkpoint": _checkpoint,
    "checkpoint_sequential": _checkpoint_sequential,
    "from_numpy": _from_numpy,
    "device": _device,
    "register_parametrization": _parametrize,
}
