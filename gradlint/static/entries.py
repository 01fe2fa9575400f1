"""Where to start the interpreter in a file: at the top of a script, and in what its callers could call."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

from gradlint.record.facts import FRAMEWORKS
from gradlint.source import ir
from gradlint.source.project import LoweredFile, Project
from gradlint.static import calls, classes, contents, graph, modules, opaque, scopes, statements, training
from gradlint.static.python.values import ClassValue, Constant, Instance, Scope, Site, Unknown, Value, is_none
from gradlint.static.run import Frame, OutOfFuel, Run
from gradlint.static.trace import Trace
from gradlint.static.values import Kind

_SCRIPT_FUEL, _THOROUGH_FUEL, _QUICK_FUEL = 100_000, 30_000, 3_000  # statements
_TRAINING = re.compile(r"(?:\b|_)(?:backward|epoch|fit|grad\b|learn|main\b|optim|run\b|solve|step|train)", re.I)
_DIFFERENTIATES = frozenset({"backward", "manual_backward"})
_MAIN = frozenset({"__init__", "forward", *FRAMEWORKS["returns"]})
_CUTS = frozenset(
    {
        "FloatTensor", "Tensor", "Variable", "argmax", "argmin", "data", "detach", "float", "grad", "item",
        "load_state_dict", "no_grad", "numpy", "round", "sample", "sign", "tensor", "vector_to_parameters",
    }
)  # fmt: skip


@dataclass(frozen=True)
class EntryPoint:
    file: LoweredFile
    node: ir.Class | ir.Function | None  # None for the top level

    @property
    def trains(self) -> bool:
        """Whether it is likely to have a backward pass."""
        return self.node is None or bool(self.node.words & _DIFFERENTIATES)

    def is_covered_by(self, executed: set[ir.Function]) -> bool:
        if type(self.node) is ir.Class:
            methods = [each for each in self.node.body if type(each) is ir.Function]
            return bool(executed) and all(
                each in executed for each in methods if each.name in _MAIN or _may_matter(each)
            )
        return self.node in executed

    def trace(self, project: Project, *, thorough: bool) -> Trace:
        script = self.node is None
        fuel = _QUICK_FUEL if not thorough else _SCRIPT_FUEL if script else _THOROUGH_FUEL
        run = Run(project, self.file, whole_program=script, thorough=thorough, fuel=fuel)
        try:
            if self.node is None:
                _script(run)
            else:
                _library(run, self.node)
        except (OutOfFuel, RecursionError):
            run.trace.complete = False
            run.trace.add_gap("out-of-fuel", "the code is too long to follow to its end", run.frame.site)
        return run.trace


def entries(file: LoweredFile) -> Iterator[EntryPoint]:
    if _is_script(file):
        yield EntryPoint(file, None)
    for bound in file.bindings.values():
        node = bound[-1]
        if type(node) is ir.Class or (type(node) is ir.Function and _may_matter(node)):
            yield EntryPoint(file, node)


def _is_script(file: LoweredFile) -> bool:
    """Whether the top level may train, rather than only define things."""
    words = file.module.words
    if _TRAINING.search(" ".join(words)):
        return True
    if any(type(each) is ir.If and _is_main_guard(each.arms[0][0]) for each in file.module.body):
        return True
    used = [file.bindings[word][-1] for word in words if word in file.bindings]
    works = any(isinstance(each, ir.Evaluate | ir.For | ir.While | ir.With) for each in file.module.body)
    signs = _DIFFERENTIATES | {"step", "optim", "fit", "train"} if works else _DIFFERENTIATES
    return any(isinstance(each, ir.Function | ir.Class) and each.words & signs for each in used)


def _is_main_guard(test: ir.Expr) -> bool:
    return type(test) is ir.Compare and any(getattr(side, "name", "") == "__name__" for side in (test.left, test.right))


def _may_matter(node: ir.Function) -> bool:
    words = node.words
    return bool(words & _DIFFERENTIATES) or (bool(words & _CUTS) and any(map(_is_loss_function, (node.name, *words))))


def _is_loss_function(word: str) -> bool:
    return word.endswith(("loss", "requires_grad", "Loss", "entropy", "entropy_with_logits", "kl_div"))


def _script(run: Run) -> None:
    scope = run.scopes[run.file.path] = Scope(run.file, None, 0)
    scope.slots["__name__"] = Constant("__main__")
    run.frame = Frame(scope)
    statements.execute(run, run.file.module.body)


def _library(run: Run, node: ir.Class | ir.Function) -> None:
    scope = scopes.module_scope(run, run.file)
    run.frame = Frame(scope, statement=node)
    run.standing_in = True
    value = scopes.lookup(run, scope, node.name)
    if type(value) is not ClassValue:
        _returned(run, calls.call_with_unknowns(run, value, run.frame.site, []))
    elif not classes.is_function(value) and not classes.is_optimizer(value):
        _class(run, value, run.frame.site)


def _methods(cls: ClassValue) -> dict[str, ir.Function]:
    found = {name: statement for each in reversed(cls.lineage) for name, statement in each.statements.items()}
    return {name: statement for name, statement in found.items() if type(statement) is ir.Function}


def _class(run: Run, cls: ClassValue, site: Site) -> None:
    own = {name: node for name, node in cls.statements.items() if type(node) is ir.Function and name != "__init__"}
    framework = [name for name in FRAMEWORKS["returns"] if name in own and cls.externals]
    trainers = [name for name, node in own.items() if node.words & _DIFFERENTIATES and name not in _DIFFERENTIATES]
    losses = [name for name, node in own.items() if name not in ("forward", *trainers) and _may_matter(node)]
    is_model = bool(cls.layer) and ("forward" in own or "__init__" in cls.statements)
    if not (framework or trainers or losses or is_model):
        return
    if not run.thorough and not (framework or trainers):
        run.deepest_nesting = 2
    initialiser = classes.member(run, cls.lineage, "__init__")
    arguments = calls.unknown_arguments(initialiser, site, [Unknown()], 0).shifted(1)
    arguments.loose |= initialiser is None
    subject = classes.instantiate(run, cls, arguments)
    if not isinstance(subject, Instance):
        return
    subject.name, run.trace.subject, run.trace.built = cls.node.name, subject, run.tick()
    _loosen(subject)
    if "training_step" in framework and subject.is_module:
        training.fit(run, subject, site)
    elif "compute_loss" in framework:
        result = _method(run, subject, "compute_loss", site)
        training.returned_loss(run, result, run.last_return or site)
    elif trainers:
        for name in _outermost(own, trainers):
            _method(run, subject, name, site)
    elif is_model and classes.defines(cls, "forward"):
        forward = classes.bound_member(run, subject, "forward")
        _returned(run, modules.call_module(run, subject, calls.unknown_arguments(forward, site, [])))
    elif is_model and not cls.unseen_base:
        losses = [name for name, node in own.items() if not name.startswith("_") and len(node.parameters) > 1]
    for name in losses:
        if own[name] not in run.trace.executed:
            _returned(run, _method(run, subject, name, site))
    if run.thorough:
        _other_uses(run, subject, cls, site)


def _outermost(methods: dict[str, ir.Function], wanted: list[str]) -> list[str]:
    """The methods that lead to the wanted ones, and that no other method calls."""
    leading = set(wanted)
    while more := {name for name, node in methods.items() if node.words & leading} - leading:
        leading |= more
    roots = [n for n in methods if n in leading and not any(n in methods[o].words for o in leading if o != n)]
    return roots or wanted


def _method(run: Run, subject: Instance, name: str, site: Site) -> Value:
    return calls.call_with_unknowns(run, classes.bound_member(run, subject, name), site, [])


def _loosen(instance: Instance, depth: int = 0) -> None:
    """Any caller may have set a flag or a counter, or have called a method that fills in a None."""
    filled = {name for cls in (instance.cls.lineage if instance.cls else ()) for name in _filled_later(cls)}
    for name, value in instance.slots.items():
        if type(value) is Constant and (isinstance(value.value, int | float) or (is_none(value) and name in filled)):
            instance.slots[name] = Unknown()
        elif isinstance(value, Instance) and not value.is_module and not depth:
            _loosen(value, 1)


def _filled_later(cls: ClassValue) -> frozenset[str]:
    known = cls.scope.file.assigned
    if cls.node not in known:
        methods = (node for name, node in cls.statements.items() if type(node) is ir.Function and name != "__init__")
        known[cls.node] = frozenset(name for node in methods for name in _assigned(node.body))
    return known[cls.node]


def _assigned(block: ir.Block) -> Iterator[str]:
    """The attributes that a method plainly sets."""
    for statement in block:
        if type(statement) is ir.Assign:
            yield from (target.name for target in statement.targets if type(target) is ir.Attribute)
        elif type(statement) is ir.If:
            for _, body in statement.arms:
                yield from _assigned(body)


def _returned(run: Run, result: Value) -> None:
    """A caller may differentiate any tensor that it gets back."""
    site = run.last_return or run.frame.site
    for node in graph.operands(run, (result,)):
        if node.kind not in (Kind.ARRAY, Kind.NUMBER):
            training.sink(run, node, site, certain=False)


def _other_uses(run: Run, subject: Instance, cls: ClassValue, site: Site) -> None:
    """What `forward` leaves untrained, another method may hand out, update or register."""
    trace = run.trace
    trace.exposed |= _kept_graphs(run, subject)
    trace.judged_until = run.tick()
    run.training = True
    judged, trains = set(trace.executed), any(sink.certain for sink in trace.passes)
    for name, node in _methods(cls).items():
        if name in _MAIN or name.endswith(".setter") or (node in judged and trains):
            continue
        before, fuel = dict(subject.slots), run.fuel
        run.fuel = min(fuel, _QUICK_FUEL // 3)
        escaped, result = trace.escaped, None
        with suppress(OutOfFuel):
            result = _method(run, subject, name, site)
        # A caller may train the parameters that it gets, and differentiate any other tensor.
        trace.exposed |= trace.escaped
        trace.escaped = trace.escaped if trains else escaped
        run.fuel = fuel
        if result is not None and result is not subject:
            trace.escaped |= contents.trainables_in(result)
            trace.exposed |= opaque.reach(run, [result])
        trace.reassigned |= (
            set() if node in judged else {key for key, value in subject.slots.items() if before.get(key) is not value}
        )
        trace.exposed |= _kept_graphs(run, subject)
        subject.slots = before


def _kept_graphs(run: Run, subject: Instance) -> int:
    """A caller may pick up an auxiliary loss from an attribute."""
    trainables = 0
    for node, store in run.trace.attributes:
        trainables |= 0 if store.in_init else node.live
    return trainables
