"""Operations on tensors: operators, indexing, attributes, and what methods and torch's functions share."""

from __future__ import annotations

from gradlint.record.cut_kinds import CutKind
from gradlint.record.facts import OPERATIONS, TORCH
from gradlint.static import graph, opaque, training, writes
from gradlint.static.python.values import (
    FALSE,
    NONE,
    TRUE,
    Arguments,
    Constant,
    External,
    Method,
    Sequence,
    Site,
    Unknown,
    Value,
    text_of,
)
from gradlint.static.run import Run
from gradlint.static.values import FROM_GRAD, OUTSIDE, Kind, Op, Stage, Tensor

_OPERATORS = {"+": Op.ADD, "-": Op.SUB, "*": Op.MUL, "/": Op.DIV, "@": Op.MATMUL}
_NAMED_OPERATORS = {"add": "+", "sub": "-", "subtract": "-", "mul": "*", "multiply": "*", "div": "/", "divide": "/"}
_PRODUCTS = frozenset({"addmm", "bmm", "conv1d", "conv2d", "conv3d", "einsum", "linear", "matmul", "mm", "mv"})
_GROUPS = {
    "linear": Op.LINEAR,
    "sums": Op.SUM,
    "reductions": Op.REDUCTION,
    "saves_result": Op.SAVES_RESULT,
    "saves_operands": Op.SAVES_OPERANDS,
}
_NO_EFFECT = frozenset({"record_stream", "retain_grad", "share_memory_"})
_DEFAULT_PLACES = frozenset({"cpu", "float", "float32", "FloatTensor"})
_OTHER_TYPES = frozenset({"bfloat16", "double", "float16", "float64", "half", "DoubleTensor", "HalfTensor"})
_INTEGER_TYPES = TORCH["integer_types"] | {"LongTensor", "IntTensor", "ByteTensor", "BoolTensor"}


def binary(run: Run, operator: str, left: Value, right: Value, site: Site) -> Tensor:
    first, second = graph.node_of(run, left), graph.node_of(run, right)
    if operator in ("*", "/", "**"):
        # What multiplies a whole loss is its weight.
        if type(left) is Unknown and second.stage and first.live <= OUTSIDE:
            first = run.blank
        elif type(right) is Unknown and first.stage and second.live <= OUTSIDE:
            second = run.blank
    kinds = {node.kind for node, value in ((first, left), (second, right)) if type(value) is Tensor}
    if Kind.TENSOR in kinds or Kind.MAYBE in kinds or first.live or second.live:
        kind = Kind.TENSOR
    else:
        kind = Kind.ARRAY if Kind.ARRAY in kinds else Kind.NUMBER
    result = graph.derive(run, _OPERATORS.get(operator, Op.OTHER), [first, second], site, kind)
    return graph.cut(run, CutKind.DISCRETE, operator, result, site) if operator == "//" else result


def compare(run: Run, operator: str, left: Value, right: Value, site: Site) -> Tensor:
    both = graph.derive(run, Op.OTHER, graph.operands(run, (left, right)), site)
    both.stage = Stage.ELEMENTS
    return graph.cut(run, CutKind.DISCRETE, f"the comparison `{operator}`", both, site)


def index(run: Run, handle: Tensor, key: Value, site: Site) -> Tensor:
    node = handle.now or handle
    if node.kind is Kind.MAYBE:
        return graph.derive(run, Op.PART, [node], site, Kind.MAYBE)
    keys = key.items.values if type(key) is Sequence and key.kind == "tuple" else (key,)
    if all(type(each) in (Constant, Unknown) for each in keys):
        return graph.view(run, Op.VIEW, handle, site)
    # Gradient does not reach an index, whatever is believed about it.
    chosen = [each for each in graph.operands(run, keys) if not each.live]
    return graph.derive(run, Op.OTHER, [node, *chosen], site, node.kind)


def attribute(run: Run, handle: Tensor, name: str, site: Site) -> Value:
    node = handle.now or handle
    group = OPERATIONS.get(name)
    if name == "data" and (node.kind is not Kind.MAYBE or _is_no_record(node)):
        return detach(run, ".data", handle, site)
    if name == "grad":
        for trainable in run.trace.members(node.alias):
            trainable.wanted = True
        if node.op != Op.TRAINABLE and node.live > OUTSIDE:
            run.trace.asked.append(node)
        return Tensor(Op.GRAD, (node,), 0, FROM_GRAD, Kind.TENSOR, site, run.tick())
    if name == "requires_grad":
        if not node.live and node.op in (Op.NO_GRAD, Op.DETACHED):
            return FALSE
        leaf_or_none = graph.single_trainable(run, handle)
        if leaf_or_none is None or leaf_or_none.may_be_frozen or leaf_or_none.kind == "unseen":
            return Unknown()
        return TRUE if leaf_or_none.requires_grad else FALSE
    if group == "descriptions":
        return Unknown()
    if name in ("T", "mT", "H", "mH"):
        return graph.view(run, Op.TRANSPOSE, handle, site)
    if node.kind is Kind.TENSOR and (group or name in ("backward", "detach")):
        return Method(handle, name)
    return graph.derive(run, Op.PART, [node], site, Kind.TENSOR if node.kind is Kind.DISTRIBUTION else Kind.MAYBE)


def _is_no_record(node: Tensor) -> bool:
    """What a model returns is a tensor if it has `.data`, unless it is a packed sequence."""
    nodes = [node]
    for _ in range(4):
        if any(each.op in (Op.PACKED, Op.GATHER) for each in nodes):
            return False
        nodes = [parent for each in nodes for parent in each.parents][:16]
    return node.op != Op.INPUT and node.live > OUTSIDE


def detach(run: Run, how: str, handle: Tensor, site: Site) -> Tensor:
    node = handle.now or handle
    result = graph.cut(run, CutKind.DETACH, how, node, site, Kind.TENSOR if node.kind is Kind.MAYBE else node.kind)
    result.op, result.alias, result.base = Op.DETACHED, handle.alias, handle.base or handle
    return result


def method(run: Run, handle: Tensor, name: str, call: Arguments) -> Value:
    node = handle.now or handle
    if node.kind is Kind.DISTRIBUTION:
        return _distribution_method(run, node, name, call)
    if name == "backward":
        return training.backward(run, node, call.shifted(0, handle))
    if name == "requires_grad_":
        writes.set_requires_grad(run, handle, call.get(0, "requires_grad", "mode") or TRUE, call.site)
        return handle
    if name == "numpy":
        return graph.cut(run, CutKind.ARRAY, ".numpy()", node, call.site, Kind.ARRAY)
    if name == "retain_grad":
        run.trace.retained.add(node)
    if name.startswith("register_") and name.endswith("hook"):
        run.gradient_hooks.append((call, [handle] if "accumulate" in name else []))
        return Unknown()
    if name in _NO_EFFECT:
        return NONE
    if name == "new":
        return graph.constant(run, call.site)
    if node.kind is Kind.MAYBE and name not in OPERATIONS and name != "detach" and not name.endswith("_"):
        return opaque.tensor_method(run, node, name, call)
    result = operation(run, name, call.shifted(0, handle))
    if node.kind is Kind.ARRAY and type(result) is Tensor and result.kind is Kind.TENSOR and result is not handle:
        result.kind = Kind.ARRAY
    return result


def _distribution_method(run: Run, node: Tensor, name: str, call: Arguments) -> Tensor:
    if name in ("sample", "sample_n"):
        if node.op == Op.REPARAMETERISED:
            return graph.cut(run, CutKind.SAMPLE, "sample()", node, call.site)
        return graph.cut(run, CutKind.DISCRETE, "drawing a sample", node, call.site)
    if name == "log_prob":
        run.trace.scored |= graph.node_of(run, call.get(0, "value") or NONE).cuts
    kind = Kind.DISTRIBUTION if name == "expand" else Kind.TENSOR
    return graph.derive(run, Op.OTHER, [node, *graph.operands(run, call.values)], call.site, kind)


def operation(run: Run, name: str, call: Arguments) -> Value:
    """`torch.name(x, ...)` or `x.name(...)`."""
    site = call.site
    first = call.get(0, "input", "data", "tensors") or NONE
    group = OPERATIONS.get(name)
    if group == "descriptions":
        return Unknown()
    if group == "factories":
        placed = "device" in call.keywords or "like" in name or "new" in name or call.loose
        return _made(run, Tensor(Op.PLACED if placed else Op.CONSTANT, (), 0, 0, Kind.TENSOR, site, run.tick()), call)
    if group in ("rewraps", "list_rewraps"):
        return _rewrap(run, name, call.shifted(1) if name == "new_tensor" else call)
    if name.endswith("_") and not name.endswith("__"):
        return writes.in_place(run, _handle(run, first), name, graph.operands(run, call.values[1:]), site)
    if name == "detach":
        return detach(run, ".detach()", _handle(run, first), site)
    if name in _NAMED_OPERATORS and len(call.args) == 2 and not call.keywords:
        return binary(run, _NAMED_OPERATORS[name], first, call.args[1], site)
    if group == "views":
        return graph.view(run, Op.VIEW, _handle(run, first), site)
    if group == "transposes":
        return graph.view(run, Op.TRANSPOSE, _handle(run, first), site)
    if name == "contiguous" and graph.single_trainable(run, first) is not None:
        return first
    if group == "reshapes" and graph.node_of(run, first).op != Op.TRANSPOSE:
        return graph.view(run, Op.VIEW, _handle(run, first), site)
    if group == "moves":
        return _move(run, name, _handle(run, first), call)
    if group == "to_python":
        return graph.cut(run, CutKind.NUMBER, f".{name}()", graph.node_of(run, first), site, Kind.NUMBER)
    return _compute(run, name, group, call)


def _handle(run: Run, value: Value) -> Tensor:
    return value if type(value) is Tensor else graph.node_of(run, value)


def _compute(run: Run, name: str, group: str | None, call: Arguments) -> Value:
    site = call.site
    if group in ("splits", "linear", "sums", "reductions", "reshapes"):
        nodes = graph.operands(run, [call.get(0, "input", "tensors") or NONE])
        if name in ("dot", "dist"):
            nodes = graph.operands(run, call.values)
    else:
        nodes = graph.operands(run, call.values)
    if group == "losses" or name.endswith("_loss"):
        return loss(run, nodes, site)
    op = Op.MATMUL if name in _PRODUCTS else Op.CLONE if name == "clone" else _GROUPS.get(group or "", Op.OTHER)
    result = graph.derive(run, op, nodes, site)
    if group == "non_differentiable":
        result.stage = Stage.ELEMENTS
        return graph.cut(run, CutKind.DISCRETE, f"`{name}`", result, site)
    if group in ("sums", "reductions") or (group == "ranked" and len(call.values) == 1 and name != "sort"):
        result.stage = max(Stage.REDUCED, max((node.stage for node in nodes), default=Stage.ELEMENTS))
    elif group == "ranked" and (name not in ("max", "min") or "dim" in call.keywords or type(call.get(1)) is Constant):
        indices = graph.cut(run, CutKind.DISCRETE, f"the indices of `{name}`", result, site)
        pair = Sequence("tuple", (result, indices), True, run.clock)
        pair.fields = ("values", "indices")
        return pair
    elif group == "splits":
        return Sequence("tuple", (result,), False, run.clock)
    if type(out := call.keywords.get("out")) is Tensor:
        return writes.in_place(run, out, "copy_", [result], site)
    return result


def loss(run: Run, nodes: list[Tensor], site: Site) -> Tensor:
    result = graph.derive(run, Op.LOSS, nodes, site)
    result.stage = Stage.LOSS
    if result.live > OUTSIDE:
        run.trace.losses.append(result)
    return result


def _places(call: Arguments) -> list[str | None]:
    """The devices and dtypes that a call names; None for one that is not known."""
    values = [*call.args[1:], *(call.keywords[key] for key in ("device", "dtype") if key in call.keywords)]
    return [value.path.rpartition(".")[2] if type(value) is External else text_of(value) for value in values]


def _move(run: Run, name: str, handle: Tensor, call: Arguments) -> Tensor:
    places = _places(call) if name in ("to", "type", "type_as") else [name]
    node = handle.now or handle
    if any(place in _INTEGER_TYPES for place in places):
        return graph.cut(run, CutKind.DISCRETE, "a cast to an integer type", node, call.site)
    if node.op == Op.TRAINABLE:
        placed = all(trainable.placed for trainable in run.trace.members(node.alias))
        if placed or all(place in _DEFAULT_PLACES for place in places):
            return handle
    return graph.view(run, Op.CAST if any(place in _OTHER_TYPES for place in places) else Op.MOVE, handle, call.site)


def _made(run: Run, tensor: Tensor, call: Arguments) -> Tensor:
    if "requires_grad" in call.keywords:
        writes.set_requires_grad(run, tensor, call.keywords["requires_grad"], call.site)
    return tensor


def _literal(run: Run, data: Value, call: Arguments) -> Tensor:
    """`torch.Tensor(3, 4)` is empty, and `torch.Tensor(array)` has the values that it was given."""
    given = type(data) is Tensor or (type(data) is not Constant and len(call.args) == 1)
    return Tensor(Op.LITERAL if given else Op.CONSTANT, (), 0, 0, Kind.TENSOR, call.site, run.tick())


def _rewrap(run: Run, name: str, call: Arguments) -> Tensor:
    data = call.get(0, "data") or NONE
    source = graph.node_of(run, data)
    items = data.items.values if type(data) is Sequence else ()
    if name in TORCH["list_rewraps"] and type(data) is not Sequence:
        return (
            graph.derive(run, Op.MOVE, [source], call.site) if source.live or source.cuts else _literal(run, data, call)
        )
    # Shapes and settings are often of unknown origin. Only a known tensor is known to have a history.
    known = [node for node in graph.operands(run, (data,)) if node.kind is not Kind.MAYBE or node.op == Op.EITHER]
    if len(known) != 1 or known[0] is not source:
        stage = max((node.stage for node in known), default=Stage.ELEMENTS)
        cuts, source = source.cuts, graph.derive(run, Op.LINEAR, known, call.site)
        source.cuts |= cuts
        source.stage = stage
    shown = name if name == "new_tensor" else f"torch.{name}"
    result = graph.cut(run, CutKind.NEW_TENSOR, f"{shown}([...])" if items else f"{shown}(...)", source, call.site)
    if result.cuts != source.cuts and items and all(type(i) is Tensor and i.kind is Kind.TENSOR for i in items):
        run.trace.cuts[-1].hints = frozenset({"all-tensors"})
    if not result.cuts:
        result.op = Op.PLACED if "device" in call.keywords else Op.CONSTANT if type(data) is Constant else Op.LITERAL
    return _made(run, result, call)
