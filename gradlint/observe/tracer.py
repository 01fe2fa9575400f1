"""What one torch operation means to lineage and to the ledger."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gradlint.observe import terms, torch_private
from gradlint.observe.code.frames import CallSite
from gradlint.observe.escapes import Escapes
from gradlint.observe.lineage import Inputs, Lineage, mark_deliberate
from gradlint.observe.operations import Operation
from gradlint.observe.trainables import Trainables
from gradlint.observe.values import WITH_DATA, TracedValue, after_cut, join, union
from gradlint.observe.writes import Writes
from gradlint.record import facts
from gradlint.record.cut_kinds import (
    CutKind,
)

Args = tuple[Any, ...]
Kwargs = dict[str, Any]
Finish = Callable[[Any], None]


class Tracer:
    def __init__(self, lineage: Lineage, escapes: Escapes, writes: Writes, trainables: Trainables) -> None:
        self.lineage, self.escapes, self.writes, self.trainables = lineage, escapes, writes, trainables
        self.ledger, self.sites = lineage.ledger, lineage.sites
        self.functions: dict[CallSite, tuple[type, int]] = {}  # each custom Function, and the trainables it was given
        self.missing_gradient: tuple[TracedValue, CallSite] | None = (
            None  # the latest `.grad` that the user's code found empty
        )
        self.checkpoints = False  # a reentrant checkpoint has run
        self.after: dict[str, Callable[[Operation, Args, Kwargs, Any], None]] = {
            "plain": self._compute,
            "flat": self._compute,
            "rewrap": self._compute,
            "template": self._template,
            "alias": self._alias,
            "escape": self._escape,
            "show": self._show,
            "get-grad": self._get_grad,
            "set-grad": self._set_grad,
            "set-data": self._set_data,
            "get-requires-grad": lambda _, args, __, out: None if out else trainables.asked(args[0]),
        }

    def read(self, operation: Operation, args: Args, kwargs: Kwargs) -> tuple[Inputs, list[Any], CallSite | None]:
        """The tracked arguments and the others, and the site unless nothing is tracked."""
        lineage = self.lineage
        inputs: Inputs = []
        others: list[Any] = []
        lineage.gather(args if operation.arguments is None else args[operation.arguments], inputs, others)
        if kwargs:
            lineage.gather((kwargs | {"out": None} if "out" in kwargs else kwargs).values(), inputs, others)
        returning = bool(others) and self.escapes.may_return(others)
        if not inputs and not returning:
            return inputs, others, None
        site = self.sites.here(ours=4)
        lineage.use(inputs, site, operation, args[0] if args else kwargs.get("tensor"))
        if returning:
            inputs += self.escapes.come_back(others, site)
        return inputs, others, site

    # Operations that make new tensors.

    def _compute(self, operation: Operation, args: Args, kwargs: Kwargs, result: Any) -> None:
        if isinstance(result, Tensor):
            if args and result is args[0]:
                return  # a move or a cast that had nothing to do
            outs = [result]
        elif isinstance(result, tuple | list):
            outs = [out for out in result if isinstance(out, Tensor)]
            if "each_operand" in operation.traits:
                given = args[0] if isinstance(args[0], tuple | list) else args
                for source, out in zip(given, outs, strict=False):
                    self._compute(operation, (source,), {}, out)
                return
        else:
            return
        inputs, others, site = self.read(operation, args, kwargs)
        if inputs and site is not None:
            made = self.lineage.derive(operation, inputs, others, site)
            for out in outs:
                if len(outs) == 1 or out.grad_fn is not None or not _is_constant_part(out, outs):
                    self._settle(operation, inputs, args, kwargs, out, made)
        if kwargs and kwargs.get("requires_grad"):
            self._template(operation, args, kwargs, result)

    def _settle(
        self, operation: Operation, inputs: Inputs, args: Args, kwargs: Kwargs, out: Tensor, made: TracedValue
    ) -> None:
        lineage = self.lineage
        if not made.live:
            if made.upstream is None:
                return
            if operation.role == "flat":
                mark_deliberate(made, CutKind.GRADIENT)
            if len(inputs) == 1 and (operation.linearity == "keep" or operation.name == "__deepcopy__"):
                made.is_trainable = inputs[0][1].is_trainable
            lineage.produce(operation, inputs, args, out, made)
        elif torch_private.node_of(out) is None:
            if id(out) not in self.ledger.by_id:
                lineage.remember(out, lineage.lose(operation, inputs, out, made))
        elif flat := _flatness(operation, inputs, args, kwargs):
            assert made.site is not None
            lineage.attach(out, lineage.sever(made, lineage.cut_site(made.site, *flat, made.live), inputs))
        else:
            lineage.produce(operation, inputs, args, out, made)

    def _template(self, operation: Operation, args: Args, kwargs: Kwargs, out: Any) -> None:
        if kwargs.get("requires_grad") and isinstance(out, Tensor) and out.grad_fn is None:
            self.trainables.mark(out, "user")

    def _alias(self, operation: Operation, args: Args, kwargs: Kwargs, out: Any) -> None:
        lineage = self.lineage
        inputs, _, site = self.read(operation, args, kwargs)
        if site is None or not inputs:
            self.sites.here()  # the merge asks which lines ran
            return
        source = inputs[0][1]
        if source.live:
            spelling = ".data" if operation.name == "data" else ".detach()"
            cut = lineage.cut_site(site, CutKind.DETACH, spelling, source.live)
            value = lineage.sever(lineage.combine(inputs, site), cut, inputs)
        else:
            if operation.name == "detach":
                mark_deliberate(source, CutKind.GRADIENT, CutKind.SAMPLE)
            value = source.with_upstream(source.upstream)
        value.alias = weakref.ref(args[0])
        lineage.remember(out, value)

    def carry(self, source: Tensor, out: Tensor) -> None:
        """Reentrant checkpointing detaches its inputs, and hands their gradients on by itself."""
        if (value := self.lineage.value(source)) is not None:
            self.lineage.remember(out, value)

    def _escape(self, operation: Operation, args: Args, kwargs: Kwargs, result: Any) -> None:
        inputs, _, site = self.read(operation, args[:1], {})
        if site is not None and inputs:
            self.escapes.leave(operation, inputs, result, site)
        else:
            self.sites.here()

    def _show(self, operation: Operation, args: Args, kwargs: Kwargs, result: Any) -> None:
        self.read(operation, args[:1], {})

    # Operations that change a tensor.

    def before_write(self, operation: Operation, args: Args, kwargs: Kwargs) -> Finish | None:
        """The arguments of an in-place operation have to be read before it runs."""
        target = (
            kwargs.get("out") if "out" in kwargs else args[0] if args else kwargs.get("tensor", kwargs.get("input"))
        )
        if isinstance(target, list | tuple) and operation.name.startswith(torch_private.FOREACH):
            rows = [tuple(a[i] if isinstance(a, list | tuple) else a for a in args) for i in range(len(target))]
            parts = [self.before_write(operation, row, kwargs) for row in rows]

            def finish_all(result: Any) -> None:
                for part in filter(None, parts):
                    part(result)

            return finish_all
        if not isinstance(target, Tensor):
            return None
        inputs, others, site = self.read(operation, args, kwargs)
        if site is None or not inputs:
            if torch_private.version_of(target) < 4 and torch.is_grad_enabled():
                here = self.sites.here()  # it may be data that a layer has saved
                return lambda _: self.writes.note(here, target, 0)
            return None
        behind, old = self.writes.behind(target), self.lineage.value(target)
        sources = [pair for pair in inputs if pair[0] is not target]
        overwrites = operation.overwrites or "out" in kwargs
        aliased = behind is not torch_private.base_of(target)

        def finish(result: Any) -> None:
            if operation.name == "detach_":
                self._detach_in_place(target, inputs, site)
                return
            self.writes.note(site, target, old.serial if old else 0)
            unrecorded = torch_private.node_of(target) is None or not torch.is_grad_enabled()
            is_loss = torch_private.node_of(behind) is not None and behind.numel() == 1
            if (aliased or unrecorded) and is_loss and operation.linearity in ("add", "subtract"):
                self._add_unrecorded(behind, sources, site)
                return
            if aliased or (
                unrecorded and (id(behind) in self.ledger.by_id or torch_private.node_of(behind) is not None)
            ):
                how = "through .data" if aliased and torch.is_grad_enabled() else "under no_grad"
                copies = bool(sources) or any(isinstance(other, Tensor) for other in others)
                whole = overwrites and target.numel() == behind.numel()
                if sources or id(behind) in self.ledger.by_id:
                    self.writes.write(behind, sources, site, f"{operation.spelling} {how}", whole=whole, copies=copies)
                if id(target) in self.ledger.by_id or behind.requires_grad:
                    return
            self._rewrite(operation, sources if overwrites else inputs, others, args, kwargs, target, site)

        return finish

    def _add_unrecorded(self, loss: Tensor, sources: Inputs, site: CallSite) -> None:
        """`loss += term` under no_grad, or through `.data`: the value changes and the gradient does not."""
        lineage, old = self.lineage, self.lineage.value(loss)
        term = lineage.combine(sources, site)
        if term.live and torch.is_grad_enabled():
            term = lineage.sever(term, lineage.cut_site(site, CutKind.DETACH, ".data", term.live), sources)
        elif term.live:
            term = lineage.lose(Operation("add_"), sources, loss, term)
        if old is not None and term.upstream is not None:
            total = old.with_upstream(join(old.upstream, term.upstream))
            total.terms = (*terms.terms_of(old), term)
            lineage.attach(loss, total)

    def _rewrite(
        self,
        operation: Operation,
        inputs: Inputs,
        others: list[Any],
        args: Args,
        kwargs: Kwargs,
        target: Tensor,
        site: CallSite,
    ) -> None:
        """An in-place operation that autograd records, or one on a tensor that has no graph to lose."""
        lineage, base = self.lineage, torch_private.base_of(target)
        known = lineage.plain(target)
        if not inputs:
            lineage.forget(target)
            return
        made = lineage.derive(operation, inputs, others, site)
        self._settle(operation, inputs, args, kwargs, target, made)
        now = lineage.value(target)
        if now is not None and known is not None and torch_private.node_of(target) is None:
            now.alias = known.alias
        if base is not target and now is not None:
            rest = lineage.value(base)
            whole = TracedValue(now.live, now.upstream, site, now.tick, now.ingredients)
            if rest is not None:
                whole.live, whole.upstream, whole.alias = (
                    whole.live | rest.live,
                    join(rest.upstream, now.upstream),
                    rest.alias,
                )
            lineage.attach(base, whole)

    def _detach_in_place(self, target: Tensor, inputs: Inputs, site: CallSite) -> None:
        lineage = self.lineage
        if (trainable := self.ledger.by_id.get(id(target))) is not None:
            trainable.frozen_at = site
        elif inputs[0][1].live:
            cut = lineage.cut_site(site, CutKind.DETACH, ".detach_()", inputs[0][1].live)
            lineage.remember(target, lineage.sever(lineage.combine(inputs, site), cut, inputs))

    def _set_data(self, operation: Operation, args: Args, kwargs: Kwargs, result: Any) -> None:
        target, data = args
        if (trainable := self.ledger.by_id.get(id(target))) is not None:
            trainable.shape = tuple(data.shape)  # lazy layers get theirs now
        if data is target or self.writes.behind(data) is target:
            return  # the second half of `p.data += x`
        inputs, _, site = self.read(operation, (data,), {})
        if inputs or trainable is not None:
            self.writes.write(target, inputs, site or self.sites.here(), "assigning to .data", whole=True, copies=True)

    # Gradients that the code handles itself.

    def _get_grad(self, operation: Operation, args: Args, kwargs: Kwargs, grad: Any) -> None:
        caller = self.sites.caller()
        if caller in ("torch", "gradlint") or (value := self.lineage.value(args[0])) is None:
            return
        site = self.sites.here()
        if grad is None:
            self.missing_gradient = value, site
        trainable = self.ledger.by_id.get(id(args[0]))
        if trainable is None:
            self.trainables.asked_of_non_leaves |= value.live if grad is None else 0
            return
        self.ledger.read |= trainable.bit
        if grad is not None:
            self.ledger.consume(trainable.bit, keep=True)
            if grad.grad_fn is None:
                # The gradient of an input is a function of the network, as a gradient penalty needs it to be.
                behind = trainable.bit | self.ledger.last_reached * (
                    trainable.as_input and not self.ledger.held & trainable.bit
                )
                cut = self.lineage.cut_site(site, CutKind.GRADIENT, ".grad", behind)
                known = self.lineage.plain(grad)
                upstream = join(known.upstream if known else None, after_cut(None, cut, behind, self.ledger.tick))
                made = TracedValue(0, upstream, site, self.ledger.tick, WITH_DATA)
                self.lineage.remember(grad, made)

    def _set_grad(self, operation: Operation, args: Args, kwargs: Kwargs, result: Any) -> None:
        if (trainable := self.ledger.by_id.get(id(args[0]))) is None or self.sites.caller() == "torch":
            return
        if args[1] is None:
            self.ledger.clear(trainable.bit, self.sites.here())
        else:
            self.ledger.assigned |= trainable.bit
            if (value := self.lineage.value(args[1])) is not None:
                self.writes.note_gradient_use(value)

    # What no mode sees.

    def trainables_in(self, args: Args, kwargs: Kwargs) -> int:
        inputs: Inputs = []
        self.lineage.gather((*args, *kwargs.values()), inputs, [])
        trainables = [trainable for tensor, _ in inputs if (trainable := self.ledger.by_id.get(id(tensor)))]
        for trainable in trainables:
            trainable.uses += 1
        return union(value.live for _, value in inputs)

    def gathered(self, outs: Any, source: Any) -> None:
        """`dist.all_gather` has filled `outs`."""
        inputs, _, site = self.read(Operation("all_gather"), (source,), {})
        if site is not None and inputs and inputs[0][1].live:
            made = self.lineage.combine(inputs, site)
            cut = self.lineage.cut_site(site, CutKind.FLAT, "all_gather", made.live)
            for out in [outs] if isinstance(outs, Tensor) else outs:
                self.lineage.remember(out, self.lineage.sever(made, cut, inputs))

    def applied(self, function: type, inputs: Inputs, inside: int, result: Any) -> None:
        """A custom Function has run. `inside` is the trainables that its forward used."""
        lineage = self.lineage
        if not inputs and not inside:
            return
        site = self.sites.here()
        lineage.use(inputs, site, Operation("apply"))
        made = lineage.combine(inputs, site, WITH_DATA)
        checkpoints = "checkpoint" in function.__name__.lower()
        self.checkpoints |= checkpoints
        for out in result if isinstance(result, tuple | list) else (result,):
            if not isinstance(out, Tensor) or id(out) in self.ledger.by_id:
                continue
            if out.grad_fn is not None:
                made.live |= inside  # a checkpoint reaches them in its backward
                lineage.attach(out, made)
                lineage.note_result(site, out, made, "apply")
                if not checkpoints and not any(out is tensor for tensor, _ in inputs):
                    self.functions[site] = function, made.live
                if len(inputs) == 1:
                    made.linear_in = terms.identities(inputs[0][1])
            elif made.live or inside:
                lost = lineage.combine(inputs, site, WITH_DATA)
                lost.live |= inside
                if made.live or not torch.is_grad_enabled():
                    lineage.remember(out, lineage.lose(Operation(f"{function.__name__}.apply"), inputs, out, lost))
                else:
                    name = f"{function.__name__}.apply"
                    how = (CutKind.CHECKPOINT, "checkpoint") if checkpoints else (CutKind.FUNCTION, name)
                    cut = lineage.cut_site(site, *how, inside)
                    lineage.remember(out, lineage.sever(lost, cut, inputs))
            elif made.upstream is not None:
                lineage.remember(out, made)

    def built(self, name: str, args: Args, out: Tensor) -> None:
        """`torch.from_numpy(...)` or `torch.Tensor(...)` has made `out`."""
        if out.grad_fn is None:
            self._compute(Operation(name, "rewrap"), args, {}, out)


def _is_constant_part(out: Tensor, outs: list[Tensor]) -> bool:
    """One of several results that never depended on a trainable, unlike the indices that come with a maximum."""
    return out.is_floating_point() and any(other.grad_fn is not None for other in outs)


def _flatness(operation: Operation, inputs: Inputs, args: Args, kwargs: Kwargs) -> tuple[CutKind, str] | None:
    """The kind and the spelling of the cut, if this call keeps the graph and sends zeros through it."""
    if operation.role == "flat":
        return CutKind.SAMPLE if "reparameterisable" in operation.traits else CutKind.FLAT, operation.spelling
    if not operation.may_be_flat:
        return None
    if "softmaxes" in operation.traits:
        return (CutKind.DEGENERATE, f"{operation.spelling} over a single element") if _along_one(args, kwargs) else None
    rounds = kwargs.get("rounding_mode") is not None
    is_real = not any(isinstance(operand, Tensor) and operand.is_complex() for operand, _ in inputs)
    effect = facts.effect(operation.path, is_real=is_real, rounds=rounds)
    if effect != "non_differentiable":
        return None
    return CutKind.FLAT, f"{operation.spelling} with a rounding_mode" if rounds else operation.spelling


def _along_one(args: Args, kwargs: Kwargs) -> bool:
    dim = args[1] if len(args) > 1 else kwargs.get("dim")
    return (
        bool(args) and isinstance(dim, int) and not args[0].is_nested and args[0].shape[dim : dim + 1 or None] == (1,)
    )
