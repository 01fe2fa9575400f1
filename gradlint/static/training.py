"""Optimizers, backward passes and gradients."""

from __future__ import annotations

from functools import partial

from gradlint.record.cut_kinds import REWRAPS, CutKind
from gradlint.static import attributes, branches, calls, containers, contents, graph, loops, modules, opaque
from gradlint.static.python.values import (
    ANY_KEY,
    NONE,
    SPENT,
    Arguments,
    Constant,
    Dictionary,
    Instance,
    Method,
    Sequence,
    Site,
    Union,
    Unknown,
    Value,
    is_none,
    is_true,
)
from gradlint.static.run import Run
from gradlint.static.trace import ClearEvent, NonLeafGiven, PassEvent, SpentIterator, StepEvent
from gradlint.static.values import FROM_GRAD, MARKS, OUTSIDE, Kind, Op, OptimizerValue, Stage, Tensor

_MOST_HOOKS = 64
_LIGHTNING_HOOKS = (
    "on_after_backward", "on_before_backward", "on_before_optimizer_step", "on_before_zero_grad", "optimizer_step",
    "optimizer_zero_grad", "on_train_epoch_end", "on_train_epoch_start",
)  # fmt: skip


def sink(run: Run, loss: Tensor, site: Site, *, certain: bool = True) -> PassEvent:
    event = PassEvent(loss, site, run.tick(), run.path, run.loops, certain)
    run.trace.events.append(event)
    run.trace.passes.append(event)
    run.training = True
    return event


def backward(run: Run, loss: Tensor, call: Arguments) -> Value:
    """`call` has the loss first."""
    if not is_none(gradient := call.get(1, "gradient", "grad_tensors")):
        # Not a scalar loss, so its parts are no terms.
        loss = graph.derive(run, Op.OTHER, [loss, *graph.operands(run, [gradient or NONE])], None)
    for cut in run.trace.cuts_in(loss.cuts) if loss.trainable is not None else ():
        if cut.kind in (*REWRAPS, CutKind.VARIABLE) and cut.site == loss.site:
            cut.forced = True
    event = sink(run, loss, call.site)
    event.retains = call.loose or any(_maybe(run, call.get(*at)) for at in ((2, "retain_graph"), (3, "create_graph")))
    if not is_none(inputs := call.keywords.get("inputs")):
        event.inputs = _asked_for(run, inputs or NONE)
    for hook, arguments in run.gradient_hooks[-_MOST_HOOKS:]:
        opaque.callbacks(run, hook, arguments)
    return NONE


def _maybe(run: Run, flag: Value | None) -> bool:
    return flag is not None and branches.truth(run, flag) is not False


def _asked_for(run: Run, inputs: Value) -> int:
    trainables = 0
    for node in graph.operands(run, (inputs,)):
        trainables |= node.live
        for trainable in run.trace.members(node.alias):
            trainable.wanted = True
    return trainables


def grad(run: Run, call: Arguments) -> Value:
    """`torch.autograd.grad`."""
    outputs = graph.node_of(run, call.get(0, "outputs") or NONE)
    if outputs.op == Op.GATHER and len(outputs.parents) == 1:
        outputs = outputs.parents[0]
    inputs = call.get(1, "inputs") or NONE
    creates = call.loose or _maybe(run, call.get(4, "create_graph"))
    weights = graph.operands(run, [call.get(2, "grad_outputs") or NONE])
    result = graph.derive(run, Op.OTHER, [outputs, *weights], call.site)
    event = sink(run, result if weights else outputs, call.site)
    event.inputs, event.accumulates = _asked_for(run, inputs), False
    event.retains = creates or _maybe(run, call.get(3, "retain_graph"))
    result.stage = Stage.ELEMENTS
    if not creates:
        result = graph.cut(run, CutKind.GRADIENT, "autograd.grad without create_graph=True", result, call.site)
    result.cuts |= MARKS if is_true(call.get(4, "create_graph")) else FROM_GRAD
    return Sequence("tuple", (result,), type(inputs) is Tensor and inputs.kind is Kind.TENSOR, run.clock)


def build(run: Run, label: str, params: Value, site: Site) -> OptimizerValue:
    optimizer = OptimizerValue(site, run.tick(), label=label, loops=run.loops)
    run.trace.optimizers.append(optimizer)
    _give(run, optimizer, params, True, site)
    return optimizer


def _give(run: Run, optimizer: OptimizerValue, value: Value, surely: bool, site: Site) -> None:
    match value:
        case Union():
            for option in value.options:
                _give(run, optimizer, option, False, site)
        case Dictionary():
            _give(run, optimizer, value.slots.get("params") or value.slots.get(ANY_KEY) or Unknown(), surely, site)
        case Sequence() if is_true(value.slots.get(SPENT)) and value in optimizer.given:
            pass
        case Sequence() if is_true(value.slots.get(SPENT)):
            lost = 0
            for node in graph.operands(run, value.items.values):
                lost |= node.live
            if lost > OUTSIDE:
                run.trace.spent.append(SpentIterator(lost, value.site, optimizer))
        case Sequence() if value.drawn_from is not None and value.items.exact and not value.items.values:
            _give(run, optimizer, value.drawn_from, surely, site)
        case Sequence() | Instance():
            optimizer.given.add(value)
            for item in containers.consume(run, value, site).values:
                _give(run, optimizer, item, surely, site)
        case Tensor():
            _give_tensor(run, optimizer, value.now or value, surely, site)
        case Unknown() if value.node is not None and value.node.trainable is not None:
            _give(run, optimizer, value.node, surely, site)
        case Unknown():
            optimizer.holds |= graph.unseen_model(run, value).bit | (value.root or value).holds
            graph.unseen_model(run, value).proven = True
            optimizer.exact = False


def _give_tensor(run: Run, optimizer: OptimizerValue, node: Tensor, surely: bool, site: Site) -> None:
    if node.op == Op.TRAINABLE:
        optimizer.holds |= node.alias
        optimizer.surely |= node.alias if surely else 0
    elif node.op == Op.EITHER:
        for parent in node.parents:
            if parent is not run.blank:
                _give_tensor(run, optimizer, parent, False, site)
    else:
        optimizer.holds |= node.live | node.alias
        if node.kind is Kind.MAYBE:
            optimizer.exact = False
        elif node.live > OUTSIDE:
            run.trace.non_leaves.append(NonLeafGiven(node, site))


def optimizer_method(run: Run, optimizer: OptimizerValue, name: str, call: Arguments) -> Value:
    if name == "step":
        closure = call.get(0, "closure")
        result = NONE if closure is None or is_none(closure) else calls.call(run, closure, call.having())
        step(run, optimizer, call.site)
        return result
    if name == "zero_grad":
        clear(run, optimizer.holds, call.site, optimizer)
    elif name.startswith("register_step"):
        optimizer.hooks += tuple(call.args[:1])
    elif name == "add_param_group":
        _give(run, optimizer, call.get(0, "param_group") or Unknown(), not run.path, call.site)
    elif name not in ("state_dict", "load_state_dict", "train", "eval"):
        optimizer.escaped = True
        if "step" in name:
            step(run, optimizer, call.site)
    return Unknown()


def optimizer_attribute(run: Run, optimizer: OptimizerValue, name: str) -> Value:
    """Through `param_groups` the code reaches the parameters, and may change which they are."""
    if name != "param_groups":
        return Method(optimizer, name) if name in ("step", "zero_grad") else Unknown()
    group = Dictionary(run.clock)
    group.open = True
    group.origin = optimizer
    held = graph.current(run, optimizer.holds)
    group.slots["params"] = Sequence("list", (graph.either(run, [*held, run.blank]),), False, run.clock)
    return Sequence("list", (group,), False, run.clock)


def step(run: Run, optimizer: OptimizerValue, site: Site) -> None:
    run.last_step = run.tick()
    running = {each.loop_began for each in run.loops}
    of_many = any(each.loop_began in run.inexact and each.loop_began not in running for each in optimizer.loops)
    run.trace.events.append(
        StepEvent(optimizer, optimizer.holds, site, run.last_step, run.path, run.last_unseen, of_many)
    )
    for hook in optimizer.hooks:
        opaque.callbacks(run, Arguments([hook], {}, site), [])


def unknown_step(run: Run, unknown: Unknown, call: Arguments) -> Value:
    """`step()` on something unknown: an optimizer from a library or a caller, or else a scheduler."""
    if unknown.optimizer is None:
        given = (unknown.root or unknown).holds
        unknown.optimizer = OptimizerValue(None, run.clock, given, exact=False, escaped=True)
        run.trace.optimizers.append(unknown.optimizer)
    return optimizer_method(run, unknown.optimizer, "step", call)


def updated_by_hand(run: Run, trainables: int, site: Site) -> None:
    run.last_step = run.tick()
    run.trace.events.append(StepEvent(None, trainables, site, run.last_step, run.path))


def clear(run: Run, trainables: int, site: Site, by: OptimizerValue | Unknown | None = None) -> None:
    if type(by) is Unknown:
        by.cleared = True
    run.trace.events.append(ClearEvent(trainables, site, run.tick(), run.path, by))


def optimizers_in(run: Run, value: Value, depth: int = 0) -> list[OptimizerValue]:
    if isinstance(value, OptimizerValue):
        return [value]
    return [found for part in contents.parts(value) if depth < 3 for found in optimizers_in(run, part, depth + 1)]


def fit(run: Run, model: Instance, site: Site) -> None:
    """What Lightning's trainer does with a module."""

    def hook(name: str) -> Value:
        return calls.call_with_unknowns(run, modules.find_method(run, model, name), site, [], 0)

    for name in ("setup", "configure_model"):
        hook(name)
    optimizers = optimizers_in(run, hook("configure_optimizers"))
    several = Sequence("list", tuple(optimizers), True, run.clock)
    handed = Unknown() if not optimizers else several if optimizers[1:] else optimizers[0]
    run.store(model, attributes.OPTIMIZERS, handed)
    for name in ("on_fit_start", "on_train_start", "on_train_epoch_start"):
        hook(name)
    run.training = True
    method = modules.find_method(run, model, "training_step")
    names = [parameter.name for parameter in calls.parameters_of(method)]
    phased = "optimizer_idx" in names and bool(optimizers)
    unknown = OptimizerValue(None, run.clock, modules.trainables_of(run, model), exact=False, escaped=True)
    phases = [[each] for each in optimizers] if phased else [optimizers or [unknown]]

    automatic = "automatic_optimization" not in model.slots or is_true(model.slots["automatic_optimization"])

    def iteration() -> None:
        hook("on_train_batch_start")
        for number, stepping in enumerate(phases):
            before = len(run.trace.passes)
            for optimizer in stepping:
                clear(run, optimizer.holds, site)
            arguments = calls.unknown_arguments(method, site, [], 0)
            if phased and names.index("optimizer_idx") < len(arguments.args):
                arguments.args[names.index("optimizer_idx")] = Constant(number)
            with run.in_call_of(model):
                result = calls.call(run, method or NONE, arguments)
            if automatic and not any(event.accumulates for event in run.trace.passes[before:]):
                returned_loss(run, result, run.last_return or calls.site_of(method) or site)
            for optimizer in stepping:
                step(run, optimizer, site)
        hook("on_train_batch_end")
        for name in _LIGHTNING_HOOKS:
            branches.maybe(run, partial(hook, name))

    loops.repeat(run, iteration)
    for optimizer in optimizers:
        optimizer.escaped = True


def returned_loss(run: Run, result: Value, site: Site) -> None:
    """A framework differentiates a tensor, the first of a tuple, or the item "loss" of a dict."""
    if type(result) is Union:
        branches.with_any(run, result.options, lambda option: returned_loss(run, option, site))
    elif type(result) is Dictionary and "loss" in result.slots:
        returned_loss(run, result.slots["loss"], site)
    elif type(result) is Sequence and result.items.exact and result.items.values:
        returned_loss(run, result.items.values[0], site)
    elif type(result) is Tensor:
        sink(run, result.now or result, site).retains = True
    else:
        for node in graph.operands(run, (result,)):
            run.escape(node.live)
