"""Trainables that get gradients which nothing applies."""

from __future__ import annotations

import ast
import math
from itertools import takewhile

from gradlint.observe.code.frames import CallSite
from gradlint.observe.code.syntax import callee, reads, targets
from gradlint.observe.ledger import OptimizerSite, TrainableEntry
from gradlint.observe.values import union
from gradlint.observe.verdicts.case import Case, Remark
from gradlint.record.finding import Location, Severity

LARGEST_BARE = 8  # elements; a larger bare tensor that requires grad may be a batch
SMALLEST_SHARE = 0.25  # an optimizer that holds less than this of what gets gradients was given a selection
_DATA = ("tensor", "Tensor", "FloatTensor", "from_numpy", "linspace", "arange")


def neglected(case: Case) -> int:
    """It got a gradient before some step, and nothing has ever made use of one."""
    ledger = case.ledger
    passed_by = union(one.got for one in case.passes if one.kind == "backward" and one.intended)
    if ledger.hand_updated and not case.optimizers:
        passed_by = union(one.got for one in case.passes[:-1])
    used = ledger.held | case.updated | ledger.overwritten | ledger.gradient_used | ledger.differentiated
    return case.open(passed_by & ~used)


def _latest(case: Case, mask: int = 0) -> OptimizerSite | None:
    """The optimizer that should have had `mask`."""
    families = {leaf.model_id for leaf in case.each(mask)} - {0}
    kin = case.where(lambda leaf: leaf.model_id in families) | union(leaf.replaces for leaf in case.each(mask))
    stepping = [record for record in case.optimizers if record.steps] or case.optimizers
    return next((record for record in stepping[::-1] if record.ever_held & kin), stepping[-1] if stepping else None)


def _built(record: OptimizerSite | None) -> Remark:
    return (f"the {record.kind} is built here, without it", record.site) if record else ("", None)


def _unapplied(case: Case, victims: int, why: str) -> str:
    who = case.subject(victims)
    return f"{who} {who.be} never updated: {why}"


def _report(
    case: Case,
    rule: str,
    severity: Severity,
    victims: int,
    place: CallSite | Location | None,
    why: str,
    label: str,
    help: str = "",
) -> None:
    case.report(
        rule,
        severity,
        victims,
        place,
        _unapplied(case, victims, why),
        label=label,
        related=[("made here", case.each(victims)[0].site), _built(_latest(case, victims))],
        observed="it gets gradients, and no optimizer holds it",
        help=help,
        status="not-updated",
    )


def replaced(case: Case) -> None:
    """Put into the model after its optimizer was built, which still holds what was there before."""
    ledger = case.ledger
    repeating = [cut for cut in list(case.lineage.cuts.values()) if cut.group == "rewrap" and cut.ticks > 1]
    rewrapped = union(cut.written for cut in repeating if cut.sources & case.meant & ~case.fed)
    late = case.where(
        lambda leaf: leaf.is_parameter and leaf.attached_at and not leaf.hidden, neglected(case) & ~rewrapped
    )
    for victims in case.grouped(late, lambda leaf: leaf.attached_at and case.statement(leaf.attached_at[0])):
        first, record = case.each(victims)[0], _latest(case, victims)
        former = union(leaf.replaces for leaf in case.each(victims))
        if first.attached_at is None or record is None or first.attached_at[1] < record.serial:
            continue
        joined = any(leaf.model_id and leaf.model_id == first.model_id for leaf in case.each(record.ever_held))
        made_once = not _remade(case, first) and first.model_id and first.maker != "copy"
        sources = union(cut.sources for cut in ledger.reached if cut.written & victims and cut.computed)
        if sources & case.meant & ~case.fed & ~former:
            continue  # the rewrap starves what it was computed from, which is the greater harm
        if former & ledger.held or (joined and made_once and not case.looks_fixed(first)):
            how = "replaced" if former else "added"
            why = f"{case.subject(victims).verb('it was', 'they were')} {how} after the {record.kind} was built"
            help = "build the optimizer after the last change to the model, or call `optimizer.add_param_group`"
            _report(case, "GRD404", "error", victims, case.statement(first.attached_at[0]), why, f"{how} here", help)
            case.claimed |= former & ~case.where(
                lambda leaf: leaf.current and leaf.uses and leaf.passes_with_gradient, former
            )


def _remade(case: Case, leaf: TrainableEntry) -> bool:
    return any(other.site is leaf.site and other.born != leaf.born for other in case.leaves)


def left_out(case: Case) -> None:
    _dropped_on_rebuild(case)
    _left_behind(case)
    _rebound(case)
    for victims in case.grouped(case.where(lambda leaf: leaf.wrapped, neglected(case)), lambda leaf: leaf.site):
        first = case.each(victims)[0]
        if first.is_parameter or first.model_id or victims & case.tracer.trainables.asked_of_non_leaves:
            non_leaf(case, victims, "it gets gradients, and no optimizer holds it")
    _made_anew(case)
    hidden = case.where(lambda leaf: leaf.hidden and leaf.current and not leaf.wrapped, neglected(case))
    unregistered(case, hidden & ~case.where(lambda leaf: _is_state(case, leaf), hidden))
    rest = case.where(lambda leaf: leaf.current and not leaf.hidden and not leaf.wrapped, neglected(case))
    for victims in case.grouped(rest, lambda leaf: leaf.model_id or leaf):
        _omitted(case, victims)


def _left_behind(case: Case) -> None:
    """The code goes on with a new model, and with the optimizer of the old one."""
    for record in case.optimizers:
        passes = [one for one in case.passes if one.kind == "backward" and one.intended == record.held]
        idle = list(takewhile(lambda one: not one.got & case.ledger.held, reversed(passes)))
        if len(idle) < 2 or not any(one.applied & record.held for one in passes):
            continue
        old = {leaf.shape for leaf in case.each(record.held)}
        new = case.where(lambda leaf: leaf.is_parameter, neglected(case) & union(one.got for one in idle))
        leaves = [leaf for leaf in case.each(new) if leaf.serial > record.serial > 0 and not leaf.in_forward]
        if leaves and old & {leaf.shape for leaf in leaves} and any(leaf.passes_with_gradient > 1 for leaf in leaves):
            victims = union(leaf.bit for leaf in leaves)
            case.report(
                "GRD404",
                "error",
                victims,
                record.site,
                _unapplied(case, victims, f"the {record.kind} still holds the model that was there before"),
                label="holds the old parameters",
                related=[("the new ones are made here", leaves[0].site), ("this changes nothing", record.stepped_at)],
                observed=f"it found no gradient after the last {len(idle)} backward passes",
                help="build a new optimizer for the new model, or keep the model and use `load_state_dict`",
                status="not-updated",
            )


def _rebound(case: Case) -> None:
    """`p = p - lr * p.grad` gives the name a new tensor, and leaves the trainable as it was."""
    ledger = case.ledger
    unmoved = ledger.read & ~(ledger.held | case.updated | ledger.overwritten | ledger.gradient_used)
    lasting = case.where(lambda leaf: leaf.passes_with_gradient > 1 and leaf.current and leaf.is_parameter, unmoved)
    for cut in list(case.lineage.cuts.values()):
        victims = case.open(cut.sources & lasting) if cut.operation == ".grad" and cut.site.calls else 0
        match victims and case.syntax.statement(cut.site.calls[0]):
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.BinOp(left=left)) if reads(left, {name}):
                who = case.subject(victims)
                case.report(
                    "GRD404",
                    "error",
                    victims,
                    case.statement(cut.site),
                    _unapplied(
                        case, victims, f"this gives the name `{name}` a new tensor, and the model keeps the old"
                    ),
                    label="the result is dropped",
                    related=[case.origin(victims)],
                    observed=f"{who} got gradients and did not change",
                    help=f"update it in place, under torch.no_grad(): `{name} -= ...`",
                    status="not-updated",
                )


def _is_state(case: Case, leaf: TrainableEntry) -> bool:
    """A plain tensor that is made again and again, like a first hidden state, is not meant to train."""
    return not leaf.is_parameter and (_remade(case, leaf) or leaf.as_input or leaf.maker == "library" or leaf.loaded)


def non_leaf(case: Case, victims: int, observed: str, refused: CallSite | None = None) -> None:
    first, who = case.each(victims)[0], case.subject(victims)
    site = first.first_use or first.site
    statement = site and site.calls and case.syntax.statement(site.calls[0])
    value = getattr(statement, "value", None)
    place = case.syntax.of_node(site.calls[0].filename, value) if site and value and targets(statement) else site  # type: ignore[arg-type]
    operation = (site.operation.strip("_") if site else "") or "an operation"
    case.report(
        "GRD401",
        "error",
        victims,
        place,
        f"{who} {who.be} never updated: what is kept is the result of `{operation}` on the trainable, and not a leaf",
        label="this gives a computed tensor",
        related=[
            ("the trainable is made here", first.site),
            ("the optimizer fails here", refused),
            _built(_latest(case, victims)),
        ],
        observed=observed,
        status="not-updated",
    )


def unregistered(case: Case, hidden: int) -> None:
    for victims in case.grouped(hidden, lambda leaf: leaf.hidden):
        first = case.each(victims)[0]
        assert first.hidden is not None
        kind, attribute = first.hidden.kind, first.hidden.attribute
        is_layers = first.module() is not None
        if kind == "tensor":
            why, help = "it is a plain tensor, which `parameters()` does not list", "wrap it in nn.Parameter"
        else:
            why = f"`parameters()` does not look into the {kind} `{attribute}`"
            wrapper = ("Module" if is_layers else "Parameter") + ("Dict" if "dict" in kind.lower() else "List")
            plain = kind in ("list", "tuple", "set", "deque") or "dict" in kind.lower()
            help = f"keep them in an nn.{wrapper}" if plain else f"make {kind} a subclass of nn.Module"
        if all(map(case.looks_fixed, case.each(victims))):
            continue  # hiding a teacher in a list is a known way to keep it out of checkpoints
        place = case.statement(first.hidden.site) or first.site
        _report(case, "GRD402", "error", victims, place, why, "not registered with the module", help)


def _made_anew(case: Case) -> None:
    fresh = case.where(lambda leaf: leaf.is_parameter and leaf.maker in ("user", "layer"), neglected(case))
    for victims in case.grouped(fresh, lambda leaf: case.statement(_builder(case, leaf))):
        leaves = case.each(victims)
        if leaves[0].site is None or not any(_remade(case, leaf) for leaf in leaves):
            continue
        if any(leaf.loaded for leaf in leaves) or any(map(case.looks_fixed, leaves)):
            case.claimed |= victims  # a fixed filter, or a stand-in for weights from elsewhere
            continue
        outside = not any(leaf.in_forward for leaf in leaves)
        if outside and _only_inputs_train(case, victims):
            case.claimed |= victims  # a random network to look at them through
            continue
        # Random features are taken of both sides of a comparison.
        twice = outside and all(leaf.uses > leaf.passes_with_gradient for leaf in leaves if leaf.passes_with_gradient)
        severity: Severity = "note" if twice or _only_inputs_train(case, victims) else "error"
        why = f"{case.subject(victims).verb('it is', 'they are')} made anew at every step"
        _report(case, "GRD403", severity, victims, _builder(case, leaves[0]), why, "made again at each call")


def _trained_with(case: Case, victims: int) -> int:
    """What was updated from the backward passes that gave them gradients."""
    passes = [one for one in case.passes if one.got & victims]
    return case.updated & union(one.got & (one.intended or -1) for one in passes if one.applied) or case.updated


def _only_inputs_train(case: Case, victims: int) -> bool:
    """What is optimized is an image, a latent or the like, and no part of a network."""
    trained = _trained_with(case, victims)
    by_hand = all(leaf.maker in ("user", "marked") or not leaf.is_parameter for leaf in case.each(trained))
    return bool(trained) and by_hand and not trained & case.ledger.weights


def _builder(case: Case, leaf: TrainableEntry) -> CallSite | None:
    """The call outside the constructors that ran to make it."""
    if leaf.site is None:
        return None
    calls = leaf.site.calls
    skipped = next((index for index, call in enumerate(calls) if call.code.co_name != "__init__"), 0)
    return case.lineage.sites.of_calls(calls[skipped:])


def _dropped_on_rebuild(case: Case) -> None:
    for record in case.optimizers:
        if 0 not in record.groups or not record.steps:
            continue
        since = [one for one in case.passes if one.tick >= record.built_at and one.intended & record.held]
        now_held = union(other.held for other in case.optimizers if other.alive) | union(one.intended for one in since)
        lost = case.open(case.ledger.held & ~now_held & union(one.got for one in since))
        if victims := case.where(lambda leaf: leaf.current, lost or neglected(case) * (not case.claimed)):
            why = f"the {record.kind} has an empty parameter group, as an iterator gives once it is used up"
            who = case.subject(victims)
            case.report(
                "GRD404",
                "error" if lost or not any(map(case.looks_fixed, case.each(victims))) else "note",
                victims,
                record.site,
                f"{who} {who.be} {'no longer' if lost else 'never'} updated: {why}",
                label="one group is empty",
                related=[("made here", case.each(victims)[0].site)],
                observed="it gets gradients, and no optimizer holds it",
                help="keep the parameters in a list, not in a generator or a filter, and check what selects them",
                status="not-updated",
            )


def _omitted(case: Case, victims: int) -> None:
    record, leaves = _latest(case, victims), case.each(victims)
    first = leaves[0]
    trained = case.where(lambda leaf: leaf.is_parameter, case.updated)
    thawed = case.where(lambda leaf: leaf.thawed_at and record and leaf.thawed_at[1] > record.serial > 0, victims)
    idle = record.held & ~case.fed if record and not record.held & case.fed else 0
    severity: Severity = "error"
    presumed = False
    why, related = "no optimizer holds " + case.subject(victims).it, list[Remark]()
    if record is not None and thawed and (thawed_at := case.each(thawed)[0].thawed_at) and not case.looks_fixed(first):
        victims, why = (
            thawed,
            f"the {record.kind} was built while {case.subject(thawed).verb('it was', 'they were')} frozen",
        )
        related.append(("unfrozen here, too late", thawed_at[0]))
    elif (
        record is not None and case.open(idle) and not case.where(lambda leaf: leaf.first_use and not leaf.loaded, idle)
    ):
        why = f"the {record.kind} holds {case.subject(idle)} instead, which the loss does not use"
        case.claimed |= idle
    elif twins := [
        r for r in case.optimizers if r is not record and record and r.held == record.held and r.alive and r.steps
    ]:
        why = f"this {twins[0].kind} holds {case.subject(twins[0].held)}, as another one does already"
        if case.looks_fixed(first) or not first.is_parameter:
            return
    elif not first.is_parameter:
        if not case.is_bare(first) or _remade(case, first) or victims & case.ledger.read:
            return
        if math.prod(first.shape) > LARGEST_BARE and len(first.shape) > 1:
            return
        made = case.syntax.statement(first.site.calls[0]) if first.site and first.site.calls else None
        is_data = math.prod(first.shape) > 1 and any(callee(node) in _DATA for node in ast.walk(made or ast.Pass()))
        severity = "error" if math.prod(first.shape) <= LARGEST_BARE and not is_data else "note"
    elif (judged := _omission(case, victims, trained)) is None:
        return
    else:
        severity = judged
        presumed = not any(leaf.model_id and leaf.model_id == first.model_id for leaf in case.each(trained))
        presumed &= all(leaf.maker != "user" for leaf in leaves)
    case.report(
        "GRD404",
        severity,
        victims,
        record.site if record and record.site and record.site.calls else first.site,
        _unapplied(case, victims, why),
        label="left out here",
        related=[(f"`{case.names.of(first)}` is made here", first.site), *related],
        observed=case.in_every_step("a gradient and no update"),
        status="not-updated",
        hints=["presumed"] if presumed else [],
    )


def _omission(case: Case, victims: int, trained: int) -> Severity | None:
    """How surely parameters outside every optimizer were meant to be in one. Often they are just not frozen."""
    leaves = case.each(victims)
    siblings = case.where(lambda leaf: leaf.model_id and leaf.model_id == leaves[0].model_id, trained)
    written = union(cut.written for cut in list(case.lineage.cuts.values()))
    if not trained or victims & written or all(map(case.looks_fixed, leaves)):
        return None
    if all(leaf.loaded and leaf.maker != "user" for leaf in leaves):
        return "note" if siblings else None
    if any(leaf.maker == "found" for leaf in leaves) and not siblings:
        return None  # it may have been loaded before we looked
    if not siblings and victims & case.ledger.compared and not victims & case.ledger.weights:
        return None  # an anchor: it is never run, and other weights are held close to it
    is_network = any(leaf.maker != "user" for leaf in leaves) or victims & case.ledger.weights
    if is_network and not _trained_with(case, victims) & case.ledger.weights:  # codes or inputs are fitted through it
        return None if _only_inputs_train(case, victims) and not siblings else "note"
    cuts = list(case.lineage.cuts.values())
    if not siblings and any(cut.sources & victims and cut.written & trained and not cut.computed for cut in cuts):
        return "note"  # what trains began as a copy of it, as a client's model does of the server's
    size, rest = _size(leaves), _size(case.each(siblings or trained))
    first_trained = min((leaf.first_used for leaf in case.each(siblings or trained) if leaf.first_used), default=0)
    is_backbone = all(leaf.first_used < first_trained and leaf.maker != "user" for leaf in leaves) and size > rest
    return "note" if is_backbone or rest < SMALLEST_SHARE * (size + rest) else "error"


def _size(leaves: list[TrainableEntry]) -> int:
    return sum(math.prod(leaf.shape) for leaf in leaves)
