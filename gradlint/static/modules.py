"""nn.Module: its layers, what it registers, and the methods that torch gives it."""

from __future__ import annotations

from collections.abc import Iterator

from gradlint.record.cut_kinds import CutKind
from gradlint.record.facts import TORCH, layer_group
from gradlint.static import (
    attributes,
    branches,
    calls,
    classes,
    containers,
    graph,
    opaque,
    ownership,
    tensors,
    training,
    writes,
)
from gradlint.static.python.values import (
    ANY_KEY,
    FALSE,
    ITEMS,
    NONE,
    TRUE,
    Arguments,
    Constant,
    Dictionary,
    Instance,
    Sequence,
    Site,
    Union,
    Unknown,
    Value,
    is_false,
    is_none,
    options,
    text_of,
)
from gradlint.static.run import Run
from gradlint.static.values import STATE_DICT, Kind, ModuleValue, Op, Stage, Tensor

LISTS = frozenset({"Sequential", "ModuleList", "ParameterList"})
DICTS = frozenset({"ModuleDict", "ParameterDict"})
RETURN_SELF = frozenset(
    {"bfloat16", "cpu", "cuda", "double", "eval", "float", "half", "share_memory", "to", "to_empty", "train", "type"}
)
METHODS = RETURN_SELF | {
    "__call__", "__init__", "__setattr__", "add_module", "apply", "buffers", "children", "forward", "get_parameter",
    "get_submodule", "load_state_dict", "modules", "named_buffers", "named_children", "named_modules",
    "named_parameters", "parameters", "register_buffer", "register_forward_hook", "register_forward_pre_hook",
    "register_module", "register_parameter", "requires_grad_", "state_dict", "zero_grad",
}  # fmt: skip

# A name is None where it is not known.
Named = tuple[str | None, Value]


def is_layer(name: str) -> bool:
    return name == "Module" or name in LISTS or name in DICTS or layer_group(name) is not None


def new_layer(run: Run, name: str, call: Arguments) -> Instance:
    layer = ModuleValue(None, name, call.site, run.tick())
    run.trace.modules.append(layer)
    initialise(run, layer, call)
    return layer


def pretrained_embedding(run: Run, call: Arguments) -> Instance:
    layer = new_layer(run, "Embedding", call.having())
    trainable = run.trace.trainables[-1]
    trainable.loaded = trainable.restored = True
    frozen = branches.truth(run, call.get(1, "freeze") or TRUE)
    writes.switch(run, trainable.bit, None if frozen is None else not frozen)
    return layer


def initialise(run: Run, module: Instance, call: Arguments) -> None:
    """The `__init__` of the torch class that a module is, or derives from."""
    name = module.layer
    if name in LISTS or name in DICTS:
        given = call.get(0, "modules", "values", "parameters")
        content: Value
        if name in DICTS or type(given) is Dictionary:
            content = containers.new_dict(run, call.having(*call.values[:1]))
        elif name == "Sequential":
            content = Sequence("list", tuple(call.args), not call.loose, run.clock)
        else:
            content = containers.copy(run, "list", NONE if given is None else given, call.site)
        run.store(module, ITEMS, content)
        if isinstance(content, Sequence | Dictionary):
            content.owner = (module, ITEMS)
        for key, child in _entries(content):
            ownership.adopt(child, module, key or "*")
        return
    group = layer_group(name)
    if group in (None, "plain", "loss") or any(
        is_false(call.keywords.get(k)) for k in ("affine", "elementwise_affine")
    ):
        return
    has_bias = group == "weighted" and not is_false(call.get(2, "bias") if name == "Linear" else call.get(-1, "bias"))
    for part in ("weight", "bias") if has_bias else ("weight",) if group.startswith("weight") else ("*",):
        trainable = run.new_trainable("layer", call.site)
        trainable.owner = (module, part)
        trainable.may_be_frozen = any(
            type(call.keywords.get(key, TRUE)) is not Constant for key in ("affine", "elementwise_affine")
        )
        trainable.loaded = "_weight" in call.keywords
        run.store(module, part, trainable.tensor)
    if group == "weighted" and not has_bias:
        run.store(module, "bias", NONE)


def _entries(content: Value) -> Iterator[Named]:
    for option in options(content):
        if type(option) is Sequence:
            exact = option.items.exact
            yield from ((str(index) if exact else None, item) for index, item in enumerate(option.items.values))
        elif type(option) is Dictionary:
            yield from ((key if isinstance(key, str) else None, item) for key, item in option.slots.items())


def _registered(module: Instance) -> Iterator[tuple[str | None, Value, bool]]:
    """Each attribute or item, and whether it is there for certain."""
    for key, value in module.slots.items():
        entries = _entries(value) if key == ITEMS else [(key if isinstance(key, str) else None, value)]
        for name, entry in entries:
            for option in options(entry):
                yield name, option, type(entry) is not Union or name is None


def submodules(run: Run, module: Instance, *, recurse: bool = True) -> list[Named]:
    found: dict[Value, str | None] = {module: ""}
    queue: list[tuple[str | None, Instance]] = [("", module)]
    while queue:
        prefix, parent = queue.pop()
        run.fuel -= 1 + len(parent.slots) // 16
        below = []
        for name, child, _ in _registered(parent):
            if child not in found and ((isinstance(child, Instance) and child.is_module) or _may_be_model(child)):
                found[child] = path = _path(prefix, name)
                if recurse and isinstance(child, Instance):
                    below.append((path, child))
        queue += reversed(below)
    return [(name, child) for child, name in found.items()]


def _may_be_model(value: Value) -> bool:
    if type(value) is Tensor:
        return value.op == Op.UNSEEN and value.live > 1
    return type(value) is Unknown and (value.root is None or bool(value.live or value.root.trainable))


def _path(prefix: str | None, name: str | None) -> str | None:
    return None if prefix is None or name is None else f"{prefix}.{name}" if prefix else name


def parameters(run: Run, model: Value, *, recurse: bool = True) -> tuple[list[Named], bool]:
    """The named parameters of a model, and whether that list is exact."""
    if not isinstance(model, Instance):
        return [(None, node) for node in opaque.parameters(run, model)], False
    found: dict[Value, str | None] = {}
    unseen = 0
    exact = True
    for prefix, module in submodules(run, model) if recurse else [("", model)]:
        if not isinstance(module, Instance):
            unseen |= opaque.trainables_of(run, module)
            continue
        exact = exact and prefix is not None
        if classes.has_unseen_base(module):
            unseen |= opaque.trainables_of(run, attributes.inherited(run, module))
        for name, value, surely in _registered(module):
            if type(value) is Tensor and _is_parameter(run, value, module):
                handle = value if surely else branches.perhaps(run, value)
                found.setdefault(handle, None if name == "*" else _path(prefix, name))
    named: list[Named] = [(name, handle) for handle, name in found.items()]
    if unseen:
        named.append((None, graph.either(run, [*graph.current(run, unseen), run.blank])))
    return named, exact and not unseen


def _is_parameter(run: Run, value: Tensor, module: Instance) -> bool:
    if value.op == Op.EITHER:
        return any(_is_parameter(run, parent, module) for parent in value.parents)
    trainable = graph.single_trainable(run, value) if value.op == Op.TRAINABLE else None
    return trainable is not None and (trainable.kind != "bare" or module.layer.startswith("Parameter"))


def trainables_of(run: Run, model: Value) -> int:
    trainables = 0
    for _, handle in parameters(run, model)[0]:
        trainables |= handle.alias if type(handle) is Tensor else 0
    return trainables


def find_method(run: Run, module: Instance, name: str) -> Value | None:
    """A method that the project defines."""
    return classes.bound_member(run, module, name) if module.cls is not None else None


def call_module(run: Run, module: Instance, call: Arguments) -> Value:
    with run.in_call_of(module):
        for kind, hook in module.hooks:
            if kind == "register_forward_pre_hook":
                calls.call(run, hook, call.having(module, Sequence("tuple", tuple(call.args), True, run.clock)))
        forward = module.slots.get("forward") or find_method(run, module, "forward")
        result = _forward(run, module, call) if forward is None else calls.call(run, forward, call)
        return run_hooks(run, module, [hook for kind, hook in module.hooks if kind.endswith("d_hook")], call, result)


def run_hooks(run: Run, module: Value, hooks: list[Value], call: Arguments, result: Value) -> Value:
    for hook in hooks:
        inputs = Sequence("tuple", tuple(call.args), True, run.clock)
        changed = calls.call(run, hook, call.having(module, inputs, result))
        if not is_none(changed):
            result = branches.join(run, (result, changed))
    return result


def _forward(run: Run, module: Instance, call: Arguments) -> Value:
    name, site = module.layer, call.site
    if name == "Sequential":
        value = call.get(0, "input") or Unknown()
        steps = [child for key, child in _entries(module.slots.get(ITEMS, NONE))]
        steps += [child for key, child, _ in _registered(module) if child not in steps and _is_step(child)]
        for child in steps:
            value = calls.call(run, child, call.having(value))
        return value
    group = layer_group(name)
    inputs = graph.operands(run, call.values)
    if group is None:
        return opaque.call_unknown(run, attributes.inherited(run, module), call)
    if group == "loss":
        return tensors.loss(run, inputs, site)
    if name == "Identity":
        return call.args[0] if len(call.args) == 1 else NONE
    if group == "plain":
        saves = name.lower() in TORCH["saves_result"] and not module.slots
        return graph.derive(run, Op.SAVES_RESULT if saves and name != "ReLU" else Op.OTHER, inputs, site)
    if group.startswith("weight"):
        weights = graph.operands(run, [weight(run, module, part, site) for part in ("weight", "bias")])
    else:
        weights = graph.current(run, trainables_of(run, module))
    if name.startswith("Embedding"):
        inputs = [node for node in inputs if not node.live]
    result = graph.derive(run, Op.LAYER, [*inputs, *weights], site)
    result.stage = Stage.ELEMENTS
    if group != "paired":
        return result
    # A recurrent layer answers a packed sequence with another, whose `.data` is no detach.
    packed = any(node.op == Op.PACKED for node in inputs)
    output = graph.derive(run, Op.OTHER, [result], site, Kind.MAYBE if packed else Kind.TENSOR)
    state: Value = graph.derive(run, Op.OTHER, [result], site)
    if name == "LSTM":
        state = Sequence("tuple", (state, graph.derive(run, Op.OTHER, [result], site)), True, run.clock)
    return Sequence("tuple", (output, state), True, run.clock)


def _is_step(value: Value) -> bool:
    return isinstance(value, Instance) and value.is_module


def weight(run: Run, module: Instance, name: str, site: Site) -> Value:
    value = module.slots.get(name, NONE)
    parametrization = module.slots.get(f"parametrizations.{name}")
    return value if parametrization is None else calls.call(run, parametrization, Arguments([value], {}, site))


def method(run: Run, module: Instance, name: str, call: Arguments) -> Value:
    """A method of nn.Module that the project does not override."""
    first = call.get(0, "name", "target", "fn", "hook", "state_dict", "requires_grad", "mode")
    if name in RETURN_SELF:
        if name in ("eval", "train") and not call.args:
            module.in_eval_mode = name == "eval" and not run.training
            module.set_to_train |= name == "train"
        return module
    match name:
        case "__init__":
            initialise(run, module, call)
        case "__call__":
            return call_module(run, module, call)
        case "forward":
            return _forward(run, module, call)
        case "add_module" | "register_module" | "register_parameter" | "register_buffer" | "__setattr__":
            _register(run, module, name, call)
        case "register_forward_hook" | "register_forward_pre_hook":
            module.hooks += ((name, first or Unknown()),)
            return Unknown()
        case "apply":
            if run.thorough:
                for _, child in submodules(run, module):
                    calls.call(run, first or Unknown(), call.having(child))
            return module
        case "requires_grad_":
            for _, handle in parameters(run, module)[0]:
                writes.set_requires_grad(run, graph.node_of(run, handle), first or TRUE, call.site)
            return module
        case "get_submodule" | "get_parameter":
            return _find(run, module, name, text_of(first), call.site)
        case _:
            return shared_method(run, module, name, call)
    return NONE


def container_method(run: Run, module: Instance, name: str, call: Arguments) -> Value:
    """A method that a ModuleList or a ModuleDict shares with a list or a dict."""
    result = calls.method(run, module.slots[ITEMS], name, call)
    return module if name in ("append", "extend") else result


def _register(run: Run, module: Instance, name: str, call: Arguments) -> None:
    key, value = text_of(call.get(0, "name")), call.get(1, "module", "param", "tensor") or NONE
    if name == "register_buffer" and type(value) is Tensor and not value.live and value.now is None:
        value = Tensor(Op.BUFFER, (value,), 0, value.cuts, value.kind, value.site, run.tick())
    if module.layer == "Sequential" and name == "add_module" and type(steps := module.slots.get(ITEMS)) is Sequence:
        containers.extend(run, steps, (value,), True)
    attributes.store(run, module, key, value, call.site)


def _find(run: Run, module: Instance, name: str, path: str | None, site: Site) -> Value:
    named = submodules(run, module) if name == "get_submodule" else parameters(run, module)[0]
    return branches.join(run, [value for key, value in named if path is None or key is None or key == path])


def shared_method(run: Run, model: Value, name: str, call: Arguments) -> Value:
    """What can be done with any model, seen or not."""
    if name == "zero_grad":
        training.clear(run, trainables_of(run, model), call.site)
        return NONE
    if name == "state_dict":
        return _state_dict(run, model, call)
    if name == "load_state_dict":
        sources = graph.operands(run, [call.get(0, "state_dict") or NONE]) or [graph.constant(run, call.site)]
        trainables = trainables_of(run, model)
        writes.write(run, trainables, sources, CutKind.STATE_WRITE, "load_state_dict", call.site, keeps=False)
        for trainable in run.trace.members(trainables):
            trainable.restored = True
        return Unknown()
    named: list[Named]
    if name.endswith("parameters"):
        recurse = not is_false(call.get(0 if name == "parameters" else 1, "recurse"))
        named, exact = parameters(run, model, recurse=recurse)
    elif name.endswith("buffers") or not isinstance(model, Instance):
        part = Unknown() if name.endswith("buffers") or type(model) is not Unknown else opaque.part(model, "*")
        named, exact = [(None, part)], False
    else:
        named = submodules(run, model, recurse=name.endswith("modules"))[name.endswith("children") :]
        exact = all(key is not None and isinstance(child, Instance) for key, child in named)
    items = [value for _, value in named]
    if name.startswith("named_"):
        keys = [Unknown() if key is None else Constant(key) for key, _ in named]
        items = [Sequence("tuple", pair, True, run.clock) for pair in zip(keys, items, strict=True)]
    return containers.iterator(run, tuple(items), exact, call.site)


def _state_dict(run: Run, model: Value, call: Arguments) -> Value:
    state = Dictionary(run.tick())
    state.open, state.origin = True, model
    keeps_graph = branches.truth(run, call.keywords.get("keep_vars", FALSE)) is not False
    source = Tensor(Op.GATHER, (), 0, 0, Kind.MAYBE, call.site, run.clock)
    cut = run.new_cut(CutKind.STATE_READ, STATE_DICT, call.site, source, 0)
    for name, handle in parameters(run, model)[0]:
        node = graph.node_of(run, handle)
        cut.trainables |= node.live
        entry = Tensor(Op.DETACHED, (), 0, cut.bit, Kind.TENSOR, call.site, run.tick())
        entry.alias, entry.base = node.alias, node
        containers.put(run, state, ANY_KEY if name is None else name, handle if keeps_graph else entry)
    return state
