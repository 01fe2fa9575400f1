"""Code that cannot be seen. It is assumed to pass gradient on, and to use whatever it is given."""

from __future__ import annotations

import re
from functools import partial

from gradlint.record.facts import FRAMEWORKS, OPERATIONS
from gradlint.static import branches, calls, contents, graph, modules, tensors, training, writes
from gradlint.static.python.values import (
    ITEMS,
    NONE,
    TRUE,
    Arguments,
    Bound,
    Constant,
    Dictionary,
    FunctionValue,
    Instance,
    Sequence,
    Site,
    Unknown,
    Value,
)
from gradlint.static.run import Run
from gradlint.static.trace import Replacement
from gradlint.static.values import OUTSIDE, Kind, ModuleValue, Op, OptimizerValue, Stage, Tensor

# Parts of the names of functions that only look at what they are given.
_ONLY_LOOKS = re.compile(
    r"(?:^|_)(?:accumulate|add_(?!param|module)|assert|clip|count|debug|dump|format|info|log|plot|p?print|record"
    r"|report|save|set_|show|summary|sync|update|warn|watch|write)",
    re.IGNORECASE,
)
_MODEL_METHODS = frozenset(
    {"children", "load_state_dict", "modules", "named_children", "named_modules", "named_parameters", "parameters"}
)
_TENSOR_METHODS = frozenset({"backward", "detach", "numpy"})


def part(unknown: Unknown, key: object) -> Value:
    """An attribute or an item; the same one each time, so that two tests of it agree."""
    if unknown.parts is None:
        unknown.parts = {}
    if key not in unknown.parts:
        unknown.parts[key] = Unknown(unknown.live, unknown.root or unknown)
    return unknown.parts[key]


def test(unknown: Unknown, question: object) -> Value:
    """The answer to a question about something unknown; the same one each time."""
    if unknown.parts is None:
        unknown.parts = {}
    return unknown.parts.setdefault(question, Unknown())


def set_part(run: Run, unknown: Unknown, key: object, value: Value) -> None:
    if key != "*" and type(value) is not Constant:
        old = None if unknown.parts is None else unknown.parts.get(key)
        unknown.parts = {**(unknown.parts or {}), key: branches.join(run, (old, value)) if old and run.path else value}
    root, given = unknown.root or unknown, reach(run, [value])
    root.holds |= given
    if (
        isinstance(value, Instance)
        and root.trainable is not None
        and any(o.surely & root.trainable.bit for o in run.trace.optimizers)
    ):
        run.trace.replacements.append(Replacement(root.trainable.bit, given, run.frame.site, run.tick()))
    elif type(value) is not Tensor or value.trainable is not None:
        run.escape(given)


def trainables_of(run: Run, value: Value) -> int:
    if type(value) is Unknown:
        return graph.unseen_model(run, value).bit | (value.root or value).holds & ~OUTSIDE
    return graph.node_of(run, value).live & ~OUTSIDE


def parameters(run: Run, model: Value) -> list[Tensor]:
    if type(model) is Unknown:
        graph.unseen_model(run, model).proven = True
    nodes = graph.current(run, trainables_of(run, model))
    if len(nodes) == 1 and type(model) is Unknown and model.root is None:
        return nodes
    return [graph.either(run, [*nodes, run.blank])] if nodes else []


def reach(run: Run, values: list[Value], *, escapes: bool = False) -> int:
    """The trainables that unseen code can get at through some values."""
    trainables = 0
    seen: set[Value] = set()
    queue = list(values)
    while queue and len(seen) < 2000:
        value = queue.pop()
        if type(value) is Constant or value in seen:
            continue
        seen.add(value)
        if type(value) is Tensor:
            trainables |= (value.now or value).live | (value.alias if value.op == Op.TRAINABLE else 0)
        elif type(value) is Unknown:
            root = value.root or value
            trainables |= root.holds | (root.trainable.bit if root.trainable else 0)
        elif type(value) is OptimizerValue:
            trainables |= value.holds
            value.escaped |= escapes
        elif type(value) is Bound:
            queue += value.args
        elif isinstance(value, Instance) and value.is_module:
            # Unseen code finds what a module registers.
            queue += (item for key, item in value.slots.items() if key == ITEMS or not _is_plain_container(item))
        elif isinstance(value, Instance):
            queue += value.slots.values()
        else:
            queue += contents.parts(value)
    run.fuel -= len(seen) // 8
    return trainables & ~OUTSIDE


def _is_plain_container(value: Value) -> bool:
    return isinstance(value, Sequence | Dictionary) and all(type(each) is not Tensor for each in contents.parts(value))


def callbacks(run: Run, call: Arguments, args: list[Value]) -> list[Tensor]:
    """Whatever a function that is handed over computes may be differentiated."""
    found: list[Tensor] = []
    for value in call.values if run.thorough else ():
        if type(value) is FunctionValue or (type(value) is Bound and type(value.callee) is FunctionValue):
            result = branches.maybe(run, partial(calls.call_with_unknowns, run, value, call.site, args))
            found += graph.operands(run, (result,))
    for node in found:
        run.escape(node.live)
    return found


def _only_looks(name: str) -> bool:
    return _ONLY_LOOKS.search(name) is not None


def call_function(run: Run, name: str, call: Arguments, own: int = 0, root: Unknown | None = None) -> Value:
    """A call of unseen code that may also use the trainables `own`."""
    looks = _only_looks(name)
    if looks and call.discarded and not any(calls.site_of(value) for value in call.values):
        return NONE
    run.last_unseen = run.tick()
    nodes = graph.operands(run, call.values)
    objects = [value for value in call.values if type(value) not in (Constant, Tensor)]
    given = reach(run, objects, escapes=not looks) if objects else 0
    nodes += callbacks(run, call, [])
    live = 0
    for node in nodes:
        live |= node.live
    # A list of tensors is only operands, but a model or its parameters can be trained elsewhere.
    run.escape(0 if looks else given & ~live | (live if call.discarded else 0))
    for node in nodes:
        run.escape(node.alias if node.op in (Op.TRAINABLE, Op.EITHER) and objects else 0)
    if root is not None:
        root.holds |= (given | live) & ~OUTSIDE if call.discarded else 0
    computed = [
        node for node in nodes if node.op not in (Op.INPUT, Op.TRAINABLE, Op.EITHER) or type(call.get(0)) is Tensor
    ]
    if not any(node.live or node.cuts for node in computed) and (not own or run.building is not None or not nodes):
        made = Unknown(live & OUTSIDE | (root.live if root else 0), root, (given | live | own) & ~OUTSIDE)
        if root is not None and (made.holds & ~own or not (own or root.live)):
            made.root = None
        return made
    if root is not None:
        own |= graph.unseen_model(run, root).bit
    return graph.derive(run, Op.UNSEEN, [*nodes, *graph.current(run, own | given)], call.site, Kind.MAYBE)


def _is_leaf(value: Value) -> bool:
    """Whether it is something unknown on which requires_grad was set."""
    return type(value) is Unknown and value.node is not None and value.node.trainable is not None


def call_unknown(run: Run, callee: Unknown, call: Arguments) -> Value:
    """Calling something unknown: a model, a loss, a class or a function."""
    root = callee.root or callee
    proven = root.trainable is not None and root.trainable.proven
    run.last_unseen = run.tick()
    has_tensor = any(type(value) is Tensor or _is_leaf(value) for value in call.values)
    if not has_tensor and (run.building is not None or not (proven or run.calling or run.training or callee.live)):
        made = call_function(run, "", call, root.holds)
        if type(made) is Unknown:
            made.live |= callee.live
        return made
    nodes = [*graph.operands(run, call.values), *callbacks(run, call, [])]
    given = reach(
        run,
        [value for value in call.values if type(value) in (Instance, ModuleValue, Bound, OptimizerValue)],
        escapes=True,
    )
    run.escape(given)
    own = graph.current(run, graph.unseen_model(run, callee).bit | root.holds | given)
    certain = proven and callee.root is None
    result = graph.derive(run, Op.LAYER if certain else Op.UNSEEN, [*nodes, *own], call.site, Kind.MAYBE)
    result.stage = Stage.ELEMENTS
    if call.discarded and not root.hooks:
        run.escape(result.live)
    return modules.run_hooks(run, callee, list(root.hooks), call, result)


def attribute(run: Run, unknown: Unknown, name: str, site: Site) -> Value:
    if OPERATIONS.get(name) == "descriptions":
        described = part(unknown, name)
        return described if type(described) is not Unknown else Unknown()
    if name == "grad":
        return tensors.attribute(run, graph.node_of(run, unknown), name, site)
    if name == "training":
        return Unknown()
    return part(unknown, name)


def method(run: Run, unknown: Unknown, name: str, call: Arguments) -> Value:
    root = unknown.root or unknown
    stored = None if unknown.parts is None else unknown.parts.get(name)
    if stored is not None and type(stored) is not Unknown:
        return calls.call(run, stored, call)
    if name in modules.RETURN_SELF:
        if name in ("train", "eval") and not call.args:
            graph.unseen_model(run, unknown).proven = True
        return unknown
    if (framework := framework_method(run, name, call)) is not None:
        return framework
    if name == "step" and all(type(value) in (FunctionValue, Bound) for value in call.values):
        return training.unknown_step(run, unknown, call)
    if name == "zero_grad":
        training.clear(run, 0, call.site, unknown)
        return NONE
    if name == "step" and not any(node.live for node in graph.operands(run, call.values)):
        return Unknown()  # What an environment answers to an action is data.
    if name in _MODEL_METHODS or (name == "state_dict" and root.trainable is not None):
        return modules.shared_method(run, unknown, name, call)
    if name == "requires_grad_":
        set_requires_grad(run, unknown, call.get(0, "requires_grad") or TRUE, call.site)
        return unknown.node if unknown.node is not None and _is_leaf(unknown) else unknown
    if name == "register_forward_hook":
        root.hooks += tuple(hook for hook in call.args[:1] if hook not in root.hooks)
        return Unknown()
    if name in ("forward", "__call__"):
        return call_unknown(run, unknown, call)
    if OPERATIONS.get(name) == "descriptions":
        return Unknown()
    if name in OPERATIONS or name in _TENSOR_METHODS or (name.endswith("_") and not name.startswith("_")):
        node = graph.node_of(run, unknown)
        if node.live or name == "backward" or any(type(value) is Tensor for value in call.values):
            return tensors.method(run, node, name, call)
        return Unknown()
    own = root.holds | (root.trainable.bit if root.trainable is not None and root.trainable.proven else 0)
    result = call_function(run, name, call, own, root)
    if type(result) is Tensor and unknown.live:
        result.live |= 0 if run.region else unknown.live
    return result


def set_requires_grad(run: Run, unknown: Unknown, flag: Value, site: Site) -> None:
    root = unknown.root or unknown
    if root.trainable is not None or root.holds or branches.truth(run, flag) is False:
        writes.switch(run, trainables_of(run, unknown), branches.truth(run, flag), surely=False)
    else:
        writes.set_requires_grad(run, graph.node_of(run, unknown), flag, site)


def framework_method(run: Run, name: str, call: Arguments) -> Value | None:
    """The methods by which Accelerate, Fabric, Lightning and GradScaler stand between a loop and torch."""
    first = call.get(0, "loss", "model", "tensor")
    if first is None:
        return None
    if name in FRAMEWORKS["backward"] and type(first) in (Tensor, Unknown):
        return training.backward(
            run, graph.node_of(run, first), Arguments([first], call.keywords, call.site, call.loose)
        )
    if name in FRAMEWORKS["wraps"] and call.args and not call.loose:
        if name == "scale" and type(first) is not Tensor:
            return None
        return first if len(call.args) == 1 else Sequence("tuple", tuple(call.args), True, run.clock)
    if name in ("step", "unscale_") and (optimizers := training.optimizers_in(run, first)):
        for optimizer in optimizers if name == "step" else ():
            training.step(run, optimizer, call.site)
        return Unknown()
    if name == "step" and type(first) is Unknown and first.cleared:
        return training.unknown_step(run, first, call.having())
    if name == "unscale_":
        return NONE
    if name == "fit" and isinstance(first, Instance) and modules.find_method(run, first, "training_step"):
        training.fit(run, first, call.site)
        return NONE
    return None


def tensor_method(run: Run, node: Tensor, name: str, call: Arguments) -> Value:
    """A method of something that is made of tensors, but may not be one."""
    if name in _MODEL_METHODS or name == "state_dict":
        return modules.shared_method(run, node, name, call)
    if name in modules.RETURN_SELF:
        return node
    if name == "step" and not call.args:
        return training.unknown_step(run, Unknown(holds=node.live), call)
    if (framework := framework_method(run, name, call)) is not None:
        return framework
    nodes = graph.operands(run, call.values)
    if call.discarded and not _only_looks(name):
        for each in nodes:
            run.escape(each.live)
    return graph.derive(run, Op.UNSEEN, [node, *nodes], call.site, Kind.MAYBE)
