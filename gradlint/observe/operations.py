"""What each torch operation means to lineage, by name. An operation that is not listed is judged by its result."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from gradlint.record.cut_kinds import CutKind

Role = Literal[
    "quiet", "plain", "template", "alias", "rewrap", "escape", "show", "flat",
    "get-grad", "set-grad", "set-data", "get-requires-grad", "set-requires-grad", "switch",
]  # fmt: skip
Linearity = Literal["", "add", "subtract", "join", "multiply", "divide", "keep"]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Their results say nothing of their arguments' values.
QUIET = _names("""
    size dim numel nelement ndimension stride storage_offset element_size data_ptr untyped_storage storage get_device
    is_contiguous is_floating_point is_complex is_inference is_pinned is_shared is_same_size is_signed has_names
    __len__ __hash__ __bool__ __index__ __dir__ __reduce_ex__ __setstate__ __contains__ __dlpack__ __dlpack_device__
    register_hook register_post_accumulate_grad_hook retain_grad record_stream share_memory_ result_type _is_view
    backward grad _make_subclass device _has_compatible_shallow_copy_type _record_function_enter_new
    _record_function_exit _cudnn_rnn_flatten_weight
""")
# They take only shape, type and device from the tensors that they are given.
TEMPLATES = _names("""
    zeros_like ones_like empty_like rand_like randn_like randint_like new_zeros new_ones new_empty new_empty_strided new
""")
FIRST_ARGUMENT_ONLY = _names("to type_as view_as expand_as reshape_as resize_as_")
NOT_FIRST_ARGUMENT = _names("new_tensor new_full full_like")
REWRAPS = _names("tensor as_tensor asarray new_tensor scalar_tensor full new_full full_like")
ESCAPES = {
    "item": (CutKind.NUMBER, ".item()"),
    "tolist": (CutKind.NUMBER, ".tolist()"),
    "__float__": (CutKind.NUMBER, "the conversion to a Python float"),
    "__int__": (CutKind.NUMBER, "the conversion to a Python int"),
    "numpy": (CutKind.ARRAY, ".numpy()"),
    "__array__": (CutKind.ARRAY, "the conversion to a NumPy array"),
}
# They keep the graph, and their gradient is zero everywhere.
FLAT = _names("round floor ceil trunc fix sign sgn bernoulli poisson normal")
# Each result comes from the argument in the same place, and from no other.
PAIRWISE = _names("broadcast_tensors meshgrid atleast_1d atleast_2d atleast_3d")
SOFTMAXES = _names("softmax log_softmax")
CLAMPS = _names("clamp clip clamp_min clamp_max relu hardtanh")
PRODUCTS = _names("matmul __matmul__ __rmatmul__ mm bmm addmm einsum")
# In place, and nothing of the old content is left.
OVERWRITES = _names("""
    copy_ set_ fill_ zero_ normal_ uniform_ random_ bernoulli_ constant_ kaiming_uniform_ _foreach_copy_ _foreach_zero_
""")
COMPARISONS = _names("""
    sub subtract __sub__ __rsub__ rsub div __truediv__ dist cdist pairwise_distance cosine_similarity allclose isclose
    equal eq ne lt le gt ge __eq__ __ne__ __lt__ __le__ __gt__ __ge__ mse_loss l1_loss smooth_l1_loss kl_div dot
""")
LAYERS = _names("""
    linear bilinear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d embedding embedding_bag
    lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell multi_head_attention_forward
    batch_norm layer_norm group_norm
""")
# They apply their later arguments, as weights, to the first.
WEIGHING = (LAYERS | PRODUCTS) - _names("embedding embedding_bag")
_LOSSES = _names("cross_entropy binary_cross_entropy binary_cross_entropy_with_logits kl_div")
_MAGNITUDES = _names("pow __pow__ square abs __abs__ norm linalg_norm linalg_vector_norm var std")
_LINEAR: dict[Linearity, frozenset[str]] = {
    "add": _names("add __add__ __radd__ __iadd__"),
    "subtract": _names("sub subtract rsub __sub__ __rsub__ __isub__"),
    "join": _names("stack cat concat concatenate hstack __setitem__"),
    "multiply": _names("mul multiply __mul__ __rmul__ __imul__"),
    "divide": _names("div divide true_divide __truediv__ __itruediv__ __idiv__ __div__"),
    "keep": _names("""
        sum mean nansum nanmean neg negative __neg__ to float double half bfloat16 type type_as cpu cuda clone
        contiguous view reshape squeeze unsqueeze flatten
    """),
}
_IN_PLACE_OPERATORS = _names("""
    __setitem__ __iadd__ __isub__ __imul__ __itruediv__ __idiv__ __ifloordiv__ __imod__ __ipow__ __iand__ __ior__
    __ixor__
""")
_TENSOR_PROPERTIES = _names("T mT H mH real imag")
_ROLES: dict[str, Role] = {
    "detach": "alias",
    "detach_": "alias",
    "requires_grad_": "set-requires-grad",
    "_set_grad_enabled": "switch",
    "__repr__": "show",
    "__format__": "show",
}
_GETTERS: dict[str, Role] = {"data": "alias", "grad": "get-grad", "requires_grad": "get-requires-grad"}
_SETTERS: dict[str, Role] = {"data": "set-data", "grad": "set-grad", "requires_grad": "set-requires-grad"}


@dataclass(frozen=True, slots=True)
class Operation:
    name: str
    role: Role = "plain"
    in_place: bool = False
    linearity: Linearity = ""
    loss_like: bool = False
    takes_data: bool = False
    arguments: slice | None = None  # the positional arguments whose values count, if not all

    @property
    def spelling(self) -> str:
        return _SPELLINGS.get(self.name.strip("_"), self.name.strip("_") if self.name.startswith("__") else self.name)


_SPELLINGS = dict.fromkeys(("gt", "ge", "lt", "le", "eq", "ne"), "a comparison") | {
    "setitem": "item assignment",
    "iadd": "+=",
    "isub": "-=",
    "imul": "*=",
    "itruediv": "/=",
}


def classify(func: Any) -> Operation:
    name: str = getattr(func, "__name__", "")
    if name in ("__get__", "__set__", "__delete__"):
        attribute = getattr(func.__self__, "__name__", "")
        if name == "__get__":
            return Operation(
                attribute, _GETTERS.get(attribute, "plain" if attribute in _TENSOR_PROPERTIES else "quiet")
            )
        return Operation(attribute, _SETTERS.get(attribute, "quiet") if name == "__set__" else "quiet")
    in_place = name in _IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))
    stem = name[:-1] if in_place and not name.endswith("__") else name
    role: Role = _ROLES.get(name, "plain")
    groups: tuple[tuple[Any, Role], ...] = (
        (QUIET, "quiet"),
        (TEMPLATES, "template"),
        (REWRAPS, "rewrap"),
        (ESCAPES, "escape"),
    )
    role = next((found for names, found in groups if name in names), "flat" if stem in FLAT else role)
    is_loss = name in _LOSSES or name.endswith("_loss")
    return Operation(
        name,
        role,
        in_place,
        next((linearity for linearity, names in _LINEAR.items() if stem in names), ""),
        loss_like=is_loss or stem in _MAGNITUDES,
        takes_data=is_loss or name in LAYERS,
        arguments=slice(1) if name in FIRST_ARGUMENT_ONLY else slice(1, None) if name in NOT_FIRST_ARGUMENT else None,
    )
