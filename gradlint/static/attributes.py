"""Reading and writing attributes."""

from __future__ import annotations

from gradlint.record.facts import FRAMEWORKS
from gradlint.static import (
    branches,
    calls,
    classes,
    containers,
    graph,
    modules,
    opaque,
    ownership,
    scopes,
    tensors,
    training,
    writes,
)
from gradlint.static.python.values import (
    ANY_KEY,
    ITEMS,
    NONE,
    TRUE,
    Arguments,
    Bound,
    ClassValue,
    Constant,
    Dictionary,
    External,
    FunctionValue,
    Instance,
    Method,
    Package,
    Sequence,
    Site,
    Super,
    Union,
    Unknown,
    Value,
    text_of,
)
from gradlint.static.run import Run
from gradlint.static.values import OUTSIDE, Op, OptimizerValue, Tensor

INHERITED = "<inherited>"  # stands for the part of an object that its unseen bases make
OPTIMIZERS = "<optimizers>"
_CONTAINER_METHODS = frozenset({"add", "append", "extend", "get", "insert", "items", "keys", "pop", "update", "values"})
_OBJECT_METHODS = frozenset({"__init__", "__setattr__", "__exit__", "optimizers", *FRAMEWORKS["backward"]})
_SETTINGS = frozenset({"device", "dtype", "hparams", "current_epoch", "global_step", "config"})
_REPORTS = frozenset({"log", "log_dict", "save_hyperparameters", "toggle_optimizer", "untoggle_optimizer"})


def load(run: Run, value: Value, name: str, site: Site) -> Value:
    match value:
        case Instance():
            return _of_instance(run, value, name, site)
        case Unknown():
            return opaque.attribute(run, value, name, site)
        case External():
            return External(f"{value.path}.{name}")
        case Tensor():
            return tensors.attribute(run, value, name, site)
        case Package():
            return scopes.member(run, value, name)
        case ClassValue():
            return _of_class(run, value, name)
        case Super():
            return _of_super(run, value, name, site)
        case Sequence() if name in value.fields and value.items.exact:
            return value.items.values[value.fields.index(name)]
        case Dictionary() if name in value.slots and name not in _CONTAINER_METHODS:
            return value.slots[name]
        case Sequence() | Dictionary():
            return Method(value, name)
        case OptimizerValue():
            return training.optimizer_attribute(run, value, name)
        case Union():
            return branches.over(run, value, lambda option: load(run, option, name, site))
    return Unknown()


def _of_instance(run: Run, instance: Instance, name: str, site: Site) -> Value:
    value = instance.slots.get(name)
    if value is not None:
        return modules.weight(run, instance, name, site) if type(value) is Tensor else value
    if (found := classes.bound_member(run, instance, name)) is not None:
        # A setting in a class body is a default, which a subclass may change.
        varies = type(found) is Constant and not run.trace.whole_program
        return _missing(run, instance, name) if varies else _computed(run, instance, found, name, site)
    return _beyond_the_project(run, instance, name)


def _computed(run: Run, instance: Instance, found: Value, name: str, site: Site) -> Value:
    if (
        type(found) is not Bound
        or type(found.callee) is not FunctionValue
        or found.callee.style not in ("property", "cached")
    ):
        return found
    value = calls.call(run, found, Arguments([], {}, site))
    if found.callee.style == "cached":
        run.store(instance, name, value)
    return value


def _beyond_the_project(run: Run, instance: Instance, name: str) -> Value:
    if name in _OBJECT_METHODS or name in _REPORTS or (instance.is_module and name in modules.METHODS):
        return Method(instance, name)
    if ITEMS in instance.slots and name in _CONTAINER_METHODS:
        return Method(instance, name)
    if type(named := instance.slots.get(ITEMS)) is Dictionary and (name in named.slots or ANY_KEY in named.slots):
        return containers.get_item(run, named, Constant(name), instance.site)
    if name == "__class__":
        return instance.cls or External(f"torch.nn.{instance.layer}")
    if instance.is_module:
        if name == "training":
            return TRUE
        if name == "module" and not classes.has_unseen_base(instance):
            return instance  # DataParallel and the like are taken to be the model itself
        if name in ("_modules", "_parameters") or name == "__dict__":
            return Unknown(holds=_hand_over(run, instance))
    return _missing(run, instance, name)


def _hand_over(run: Run, instance: Instance) -> int:
    """The code goes behind the attributes' backs."""
    trainables = opaque.reach(run, list(instance.slots.values()))
    run.escape(trainables)
    instance.has_unknown_names = True
    return trainables


def _missing(run: Run, instance: Instance, name: str) -> Value:
    if instance.has_unknown_names and None in instance.slots:
        return instance.slots[None]
    if not instance.is_module and (fallback := classes.bound_member(run, instance, "__getattr__")) is not None:
        return calls.call(run, fallback, Arguments([Constant(name)], {}, instance.site))
    delegates = instance.cls is not None and classes.defines(instance.cls, "__getattr__")
    if (delegates or classes.has_unseen_base(instance)) and name not in _SETTINGS:
        return opaque.part(inherited(run, instance), name)
    if instance.cls is None and name.startswith(("weight", "bias", "in_proj", "out_proj")):
        return Unknown(holds=modules.trainables_of(run, instance))
    if name not in instance.guesses:
        plain = instance.cls is None or name in _SETTINGS
        instance.guesses[name] = Unknown(
            0 if plain else OUTSIDE, holds=0 if plain or not instance.has_unknown_names else _hand_over(run, instance)
        )
    return instance.guesses[name]


def inherited(run: Run, instance: Instance) -> Unknown:
    """What an unseen base class adds. It may use all that the object has."""
    base = instance.slots.setdefault(INHERITED, Unknown(OUTSIDE))
    if type(base) is not Unknown:
        base = Unknown(OUTSIDE)
    if not instance.shallow:
        base.holds |= opaque.reach(run, list(instance.slots.values()))
    return base


def _of_class(run: Run, cls: ClassValue, name: str) -> Value:
    found = classes.member(run, cls.lineage, name)
    if found is not None:
        return classes.bind(found, cls, cls)
    if name == "__name__":
        return Constant(cls.node.name)
    return Method(cls, name) if name == "apply" and classes.is_function(cls) else Unknown()


def _of_super(run: Run, parent: Super, name: str, site: Site) -> Value:
    receiver = parent.receiver
    cls = receiver.cls if isinstance(receiver, Instance) else receiver if type(receiver) is ClassValue else None
    if cls is None or parent.after not in cls.lineage:
        return Unknown()
    found = classes.member(run, cls.lineage[cls.lineage.index(parent.after) + 1 :], name)
    if not isinstance(receiver, Instance):
        return Unknown() if found is None else classes.bind(found, receiver, cls)
    if found is None:
        return _beyond_the_project(run, receiver, name)
    return _computed(run, receiver, classes.bind(found, receiver, cls), name, site)


def builtin_method(run: Run, instance: Instance, name: str, call: Arguments) -> Value:
    """A method that an object has from outside the project."""
    if name in _REPORTS or name == "__exit__":
        return NONE
    if name == "optimizers":
        return instance.slots.get(OPTIMIZERS) or Unknown()
    if name in FRAMEWORKS["backward"]:
        return opaque.framework_method(run, name, call) or Unknown()
    if name == "__init__" and classes.has_unseen_base(instance):
        given = opaque.reach(run, call.values, escapes=True)
        inherited(run, instance).holds |= given
        run.escape(given)
    if name in _CONTAINER_METHODS:
        return modules.container_method(run, instance, name, call)
    if instance.is_module:
        return modules.method(run, instance, name, call)
    if name == "__setattr__":
        store(run, instance, text_of(call.get(0)), call.get(1) or NONE, call.site)
    return NONE


def assign(run: Run, target: Value, name: str | None, value: Value, site: Site) -> None:
    """`target.name = value`, where None is a name that is not known."""
    match target:
        case Instance():
            setter = classes.bound_member(run, target, f"{name}.setter")
            if setter is None:
                store(run, target, name, value, site)
            else:
                calls.call(run, setter, Arguments([value], {}, site))
        case Tensor():
            _assign_to_tensor(run, target, name, value, site)
        case Unknown():
            _assign_to_unknown(run, target, name, value, site)
        case Union():
            branches.with_any(run, target.options, lambda option: assign(run, option, name, value, site))
        case ClassValue() if name is not None:
            target.members[name] = value
        case Package() if name is not None and (scope := scopes.scope_of(run, target)) is not None:
            run.store(scope, name, value)
        case Dictionary():
            containers.set_item(run, target, Unknown() if name is None else Constant(name), value, site)
        case OptimizerValue():
            target.exact = target.exact and name != "param_groups"
        case _:
            run.escape(opaque.reach(run, [value]))


def _assign_to_tensor(run: Run, handle: Tensor, name: str | None, value: Value, site: Site) -> None:
    if name == "requires_grad":
        writes.set_requires_grad(run, handle, value, site)
    elif name in ("grad", "_grad"):
        if value is NONE:
            training.clear(run, handle.alias, site)
        else:
            run.set_gradient(handle.alias or handle.live)
    elif name == "data" and handle.kind.name == "TENSOR":
        writes.set_data(run, handle, value, site)
    elif nodes := graph.operands(run, (value,)):
        node = handle.now or handle
        if node.op != Op.TRAINABLE:
            handle.now = graph.derive(run, Op.UNSEEN, [node, *nodes], site, node.kind)
        run.escape(opaque.reach(run, [value]))


def _assign_to_unknown(run: Run, unknown: Unknown, name: str | None, value: Value, site: Site) -> None:
    if name == "requires_grad":
        opaque.set_requires_grad(run, unknown, value, site)
    elif name in ("grad", "_grad"):
        run.set_gradient(opaque.trainables_of(run, unknown))
    elif name != "data":
        opaque.set_part(run, unknown, name or "*", value)


def store(run: Run, instance: Instance, name: str | None, value: Value, site: Site) -> None:
    if name is None:
        instance.has_unknown_names = True
        ownership.adopt(value, instance, "*")
        run.store(instance, None, branches.join(run, (instance.slots.get(None) or value, value)))
        return
    if type(value) is not Constant:
        if instance.is_module and name in instance.slots:
            ownership.note_replacement(run, instance.slots[name], value)
        ownership.adopt(value, instance, name)
        ownership.note_store(run, value, name, instance)
        instance.stored_at[name] = site
    run.store(instance, name, value)
