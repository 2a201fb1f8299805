# Written by `python -m purine._stubs` from the tables in python/src/table. Do not edit.
"""Functions that wire ops, with the names and arguments of `torch.nn.functional` or of `torch`.

Wherever another argument is a blob, an array or a number can stand for one. Shapes are checked at
once. Arithmetic is in float32, unless a function says that it keeps integers. Indices and labels
are int64, and comparisons give bool.
"""

from collections.abc import Sequence
from typing import Any
from typing import Literal
from numpy.typing import DTypeLike
from purine.blob import Blob
from purine.blob import BlobLike
from purine.blob import IndexLike

__all__ = [
    "add", "sub", "mul", "div", "neg", "exp", "log", "sqrt", "square", "pow", "abs", "clamp", "sin",
    "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "erf", "expm1",
    "exp2", "log1p", "log2", "log10", "rsqrt", "reciprocal", "atan2", "power", "maximum", "minimum",
    "floor", "ceil", "round", "trunc", "sign", "floor_divide", "remainder", "trunc_divide", "fmod",
    "clamp_between", "eq", "ne", "lt", "le", "gt", "ge", "to_bool", "isnan", "isinf", "isfinite",
    "logical_not", "logical_and", "logical_or", "logical_xor", "where", "masked_fill",
    "bitwise_not", "bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_left_shift",
    "bitwise_right_shift", "exact_add", "exact_sub", "exact_mul", "exact_pow", "exact_maximum",
    "exact_minimum", "exact_neg", "exact_abs", "exact_where", "exact_sum", "exact_amax",
    "exact_amin", "exact_argmax", "exact_argmin", "relu", "leaky_relu", "sigmoid", "tanh", "gelu",
    "silu", "softplus", "mish", "relu6", "hardsigmoid", "hardswish", "selu", "logsigmoid",
    "log_sigmoid", "softsign", "elu", "celu", "hardtanh", "prelu", "glu", "softmax", "log_softmax",
    "dropout", "sum", "mean", "amax", "amin", "max", "min", "argmax", "argmin", "var", "std",
    "prod", "any", "all", "logsumexp", "vector_norm", "normalize", "cumsum", "cumprod", "sort",
    "argsort", "topk", "matmul", "linear", "scaled_dot_product_attention", "rotary_embedding",
    "einsum", "conv2d", "conv_transpose2d", "max_pool2d", "avg_pool2d", "global_avg_pool2d",
    "interpolate", "batch_norm", "frozen_batch_norm", "rms_norm", "layer_norm", "group_norm",
    "local_response_norm", "conv1d", "conv3d", "conv_transpose1d", "conv_transpose3d", "max_pool1d",
    "max_pool3d", "avg_pool1d", "avg_pool3d", "resize", "adaptive_avg_pool", "adaptive_max_pool",
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d",
    "adaptive_max_pool2d", "adaptive_max_pool3d", "sliding_windows", "unfold", "fold", "reshape",
    "flatten", "squeeze", "unsqueeze", "transpose", "permute", "broadcast_to", "cat", "concat",
    "stack", "split", "chunk", "narrow", "slice", "pad", "tril", "triu", "diagonal", "flip", "roll",
    "tile", "repeat_interleave", "cast", "copy", "stop_gradient", "gather", "embedding", "index",
    "index_select", "gather_elements", "gather_nd", "one_hot", "scatter", "scatter_add",
    "scatter_reduce", "scatter_nd", "index_copy", "index_add", "index_put", "cross_entropy",
    "mse_loss", "l1_loss", "huber_loss", "smooth_l1_loss", "kl_div", "binary_cross_entropy",
    "binary_cross_entropy_with_logits", "accuracy", "all_reduce", "reduce_scatter", "all_gather"
]

def add(input: BlobLike, other: BlobLike) -> Blob:
    """`input + other`, broadcast together."""

def sub(input: BlobLike, other: BlobLike) -> Blob:
    """`input - other`, broadcast together."""

def mul(input: BlobLike, other: BlobLike) -> Blob:
    """`input * other`, broadcast together."""

def div(input: BlobLike, other: BlobLike) -> Blob:
    """`input / other`, broadcast together."""

def neg(input: BlobLike) -> Blob:
    """`-input`."""

def exp(input: BlobLike) -> Blob:
    """e to the power of each element."""

def log(input: BlobLike) -> Blob:
    """The natural logarithm."""

def sqrt(input: BlobLike) -> Blob:
    """The square root."""

def square(input: BlobLike) -> Blob:
    """Each element times itself."""

def pow(input: BlobLike, exponent: float | Blob) -> Blob:
    """Each element to a power."""

def abs(input: BlobLike) -> Blob:
    """The absolute value."""

def clamp(
    input: BlobLike,
    min: float | Blob | None = None,
    max: float | Blob | None = None,
) -> Blob:
    """Each element, brought within the bounds that are given."""

def sin(input: BlobLike) -> Blob:
    """The sine."""

def cos(input: BlobLike) -> Blob:
    """The cosine."""

def tan(input: BlobLike) -> Blob:
    """The tangent."""

def asin(input: BlobLike) -> Blob:
    """The inverse sine."""

def acos(input: BlobLike) -> Blob:
    """The inverse cosine."""

def atan(input: BlobLike) -> Blob:
    """The inverse tangent."""

def sinh(input: BlobLike) -> Blob:
    """The hyperbolic sine."""

def cosh(input: BlobLike) -> Blob:
    """The hyperbolic cosine."""

def asinh(input: BlobLike) -> Blob:
    """The inverse hyperbolic sine."""

def acosh(input: BlobLike) -> Blob:
    """The inverse hyperbolic cosine."""

def atanh(input: BlobLike) -> Blob:
    """The inverse hyperbolic tangent."""

def erf(input: BlobLike) -> Blob:
    """The error function."""

def expm1(input: BlobLike) -> Blob:
    """exp(x) - 1, which stays accurate near zero."""

def exp2(input: BlobLike) -> Blob:
    """2 to the power of each element."""

def log1p(input: BlobLike) -> Blob:
    """log(1 + x), which stays accurate near zero."""

def log2(input: BlobLike) -> Blob:
    """The logarithm to base 2."""

def log10(input: BlobLike) -> Blob:
    """The logarithm to base 10."""

def rsqrt(input: BlobLike) -> Blob:
    """One over the square root."""

def reciprocal(input: BlobLike) -> Blob:
    """One over each element."""

def atan2(input: BlobLike, other: BlobLike) -> Blob:
    """The angle of the point (`other`, `input`)."""

def power(input: BlobLike, other: BlobLike) -> Blob:
    """`input` to the power of `other`, broadcast together."""

def maximum(input: BlobLike, other: BlobLike) -> Blob:
    """The larger of each pair. Equal ones share the gradient."""

def minimum(input: BlobLike, other: BlobLike) -> Blob:
    """The smaller of each pair. Equal ones share the gradient."""

def floor(input: BlobLike) -> Blob:
    """The next whole number downwards."""

def ceil(input: BlobLike) -> Blob:
    """The next whole number upwards."""

def round(input: BlobLike) -> Blob:
    """The nearest whole number, or of two the even one."""

def trunc(input: BlobLike) -> Blob:
    """The next whole number towards zero."""

def sign(input: BlobLike) -> Blob:
    """-1, 0 or 1."""

def floor_divide(input: IndexLike, other: IndexLike) -> Blob:
    """`input / other`, rounded down. Integers stay int64."""

def remainder(input: IndexLike, other: IndexLike) -> Blob:
    """What `floor_divide` leaves, with the sign of `other`."""

def trunc_divide(input: IndexLike, other: IndexLike) -> Blob:
    """`input / other`, rounded towards zero. Integers stay int64."""

def fmod(input: IndexLike, other: IndexLike) -> Blob:
    """What `trunc_divide` leaves, with the sign of `input`."""

def clamp_between(
    input: IndexLike,
    min: IndexLike | None = None,
    max: IndexLike | None = None,
) -> Blob:
    """`clamp` that keeps integers as int64. On a bound the gradient goes to `input`."""

def eq(input: IndexLike, other: IndexLike) -> Blob:
    """Where `input == other`."""

def ne(input: IndexLike, other: IndexLike) -> Blob:
    """Where `input != other`."""

def lt(input: IndexLike, other: IndexLike) -> Blob:
    """Where `input < other`."""

def le(input: IndexLike, other: IndexLike) -> Blob:
    """Where `input <= other`."""

def gt(input: IndexLike, other: IndexLike) -> Blob:
    """Where `input > other`."""

def ge(input: IndexLike, other: IndexLike) -> Blob:
    """Where `input >= other`."""

def to_bool(input: BlobLike) -> Blob:
    """Where `input` is other than zero."""

def isnan(input: BlobLike) -> Blob:
    """Where `input` is NaN."""

def isinf(input: BlobLike) -> Blob:
    """Where `input` is infinite."""

def isfinite(input: BlobLike) -> Blob:
    """Where `input` is neither infinite nor NaN."""

def logical_not(input: BlobLike) -> Blob:
    """Where `input` is zero."""

def logical_and(input: BlobLike, other: BlobLike) -> Blob:
    """Where both are other than zero."""

def logical_or(input: BlobLike, other: BlobLike) -> Blob:
    """Where either is other than zero."""

def logical_xor(input: BlobLike, other: BlobLike) -> Blob:
    """Where just one is other than zero."""

def where(condition: BlobLike, input: BlobLike, other: BlobLike) -> Blob:
    """`input` where `condition` holds and `other` elsewhere, all broadcast together."""

def masked_fill(input: BlobLike, mask: BlobLike, value: float) -> Blob:
    """`input`, with `value` where `mask` holds. The value may be infinite."""

def bitwise_not(input: BlobLike) -> Blob:
    """Each bit of an int64, or each bool, inverted."""

def bitwise_and(input: IndexLike, other: IndexLike) -> Blob:
    """The bits that both integers have."""

def bitwise_or(input: IndexLike, other: IndexLike) -> Blob:
    """The bits that either integer has."""

def bitwise_xor(input: IndexLike, other: IndexLike) -> Blob:
    """The bits in which two integers differ."""

def bitwise_left_shift(input: IndexLike, other: IndexLike) -> Blob:
    """`input << other`."""

def bitwise_right_shift(input: IndexLike, other: IndexLike) -> Blob:
    """`input >> other`."""

def exact_add(input: IndexLike, other: IndexLike) -> Blob:
    """`add` that keeps integers as int64."""

def exact_sub(input: IndexLike, other: IndexLike) -> Blob:
    """`sub` that keeps integers as int64."""

def exact_mul(input: IndexLike, other: IndexLike) -> Blob:
    """`mul` that keeps integers as int64."""

def exact_pow(input: IndexLike, other: IndexLike) -> Blob:
    """`pow` that keeps integers as int64."""

def exact_maximum(input: IndexLike, other: IndexLike) -> Blob:
    """`maximum` that keeps integers as int64."""

def exact_minimum(input: IndexLike, other: IndexLike) -> Blob:
    """`minimum` that keeps integers as int64."""

def exact_neg(input: BlobLike) -> Blob:
    """`neg` that keeps integers as int64."""

def exact_abs(input: BlobLike) -> Blob:
    """`abs` that keeps integers as int64."""

def exact_where(condition: BlobLike, input: IndexLike, other: IndexLike) -> Blob:
    """`where` that keeps integers as int64, and two of bool as bool."""

def exact_sum(
    input: BlobLike,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
) -> Blob:
    """`sum` that keeps integers as int64."""

def exact_amax(
    input: BlobLike,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
) -> Blob:
    """`amax` that keeps integers as int64."""

def exact_amin(
    input: BlobLike,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
) -> Blob:
    """`amin` that keeps integers as int64."""

def exact_argmax(input: BlobLike, dim: int, keepdim: bool = False) -> Blob:
    """`argmax` that tells apart integers which are equal as floats."""

def exact_argmin(input: BlobLike, dim: int, keepdim: bool = False) -> Blob:
    """`argmin` that tells apart integers which are equal as floats."""

def relu(input: BlobLike) -> Blob:
    """max(x, 0)."""

def leaky_relu(input: BlobLike, negative_slope: float = 0.01) -> Blob:
    """A ReLU with a slope below zero."""

def sigmoid(input: BlobLike) -> Blob:
    """The logistic function."""

def tanh(input: BlobLike) -> Blob:
    """The hyperbolic tangent."""

def gelu(input: BlobLike, approximate: str = "none") -> Blob:
    """x times the standard normal distribution function, or with `approximate="tanh"` GPT-2's form."""

def silu(input: BlobLike) -> Blob:
    """x times its sigmoid."""

def softplus(input: BlobLike) -> Blob:
    """log(1 + exp(x))."""

def mish(input: BlobLike) -> Blob:
    """x times the hyperbolic tangent of its softplus."""

def relu6(input: BlobLike) -> Blob:
    """Each element, brought within 0 and 6."""

def hardsigmoid(input: BlobLike) -> Blob:
    """x / 6 + 1 / 2, brought within 0 and 1."""

def hardswish(input: BlobLike) -> Blob:
    """x times its `hardsigmoid`."""

def selu(input: BlobLike) -> Blob:
    """`elu`, with the factors that make a network normalise itself."""

def logsigmoid(input: BlobLike) -> Blob:
    """The logarithm of the sigmoid, without its underflow."""

def log_sigmoid(input: BlobLike) -> Blob:
    """Another name for `logsigmoid`."""

def softsign(input: BlobLike) -> Blob:
    """x / (1 + abs(x))."""

def elu(input: BlobLike, alpha: float = 1.0) -> Blob:
    """x where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""

def celu(input: BlobLike, alpha: float = 1.0) -> Blob:
    """x where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere."""

def hardtanh(input: BlobLike, min_val: float = -1.0, max_val: float = 1.0) -> Blob:
    """Each element, brought within two bounds."""

def prelu(input: BlobLike, weight: BlobLike) -> Blob:
    """A ReLU with one slope below zero, or one for each channel."""

def glu(input: BlobLike, dim: int = -1) -> Blob:
    """The first half of a dimension, times the sigmoid of the second."""

def softmax(input: BlobLike, dim: int = -1) -> Blob:
    """exp(x), divided by its sum along a dimension."""

def log_softmax(input: BlobLike, dim: int = -1) -> Blob:
    """The logarithm of `softmax`, without its underflow."""

def dropout(input: BlobLike, p: float = 0.5, training: bool = True) -> Blob:
    """Zeroes elements with probability `p` and scales the others up, except in inference."""

def sum(input: BlobLike, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Blob:
    """The sum over some dimensions, or else of all elements."""

def mean(
    input: BlobLike,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
) -> Blob:
    """The mean over some dimensions, or else of all elements."""

def amax(
    input: BlobLike,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
) -> Blob:
    """The largest value over some dimensions, or else over all. Equal ones share the gradient."""

def amin(
    input: BlobLike,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
) -> Blob:
    """The smallest value over some dimensions, or else over all. Equal ones share the gradient."""

def max(input: BlobLike, dim: int | None = None, keepdim: bool = False) -> Any:
    """The largest element. With `dim`, the pair of the `values` and the `indices` along that."""

def min(input: BlobLike, dim: int | None = None, keepdim: bool = False) -> Any:
    """The smallest element. With `dim`, the pair of the `values` and the `indices` along that."""

def argmax(input: BlobLike, dim: int | None = None, keepdim: bool = False) -> Blob:
    """The position of the first largest value along a dimension, or else among all elements."""

def argmin(input: BlobLike, dim: int | None = None, keepdim: bool = False) -> Blob:
    """The position of the first smallest value along a dimension, or else among all elements."""

def var(
    input: BlobLike,
    dim: int | Sequence[int] | None = None,
    *,
    correction: float = 1,
    keepdim: bool = False,
) -> Blob:
    """The sum of squared distances from the mean, divided by their number less `correction`."""

def std(
    input: BlobLike,
    dim: int | Sequence[int] | None = None,
    *,
    correction: float = 1,
    keepdim: bool = False,
) -> Blob:
    """The square root of `var`."""

def prod(
    input: BlobLike,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
) -> Blob:
    """The product over some dimensions, or else of all elements. Integers stay int64."""

def any(input: BlobLike, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Blob:
    """Whether any element is other than zero, over some dimensions or else over all."""

def all(input: BlobLike, dim: int | Sequence[int] | None = None, keepdim: bool = False) -> Blob:
    """Whether every element is other than zero, over some dimensions or else over all."""

def logsumexp(
    input: BlobLike,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
) -> Blob:
    """The logarithm of the sum of exponentials, without their overflow."""

def vector_norm(
    input: BlobLike,
    ord: float = 2,
    dim: int | Sequence[int] | None = None,
    keepdim: bool = False,
) -> Blob:
    """The norm of an order, which may be zero or infinite, over some dimensions or else over all."""

def normalize(input: BlobLike, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Blob:
    """`input` divided by its norm along a dimension, or by `eps` if that is larger."""

def cumsum(input: BlobLike, dim: int) -> Blob:
    """Each element plus all before it along a dimension. Integers stay int64."""

def cumprod(input: BlobLike, dim: int) -> Blob:
    """Each element times all before it along a dimension. Integers stay int64."""

def sort(input: BlobLike, dim: int = -1, descending: bool = False) -> Any:
    """The pair of the sorted `values` and their `indices`. Equal ones keep their order."""

def argsort(input: BlobLike, dim: int = -1, descending: bool = False) -> Blob:
    """The `indices` of `sort`."""

def topk(input: BlobLike, k: int | str, dim: int = -1, largest: bool = True) -> Any:
    """The pair of the `k` largest or smallest `values` and their `indices`, from the most extreme."""

def matmul(input: BlobLike, other: BlobLike) -> Blob:
    """The product of matrices or vectors. Leading dimensions are broadcast."""

def linear(input: BlobLike, weight: BlobLike, bias: BlobLike | None = None) -> Blob:
    """`input @ weight.T + bias`."""

def scaled_dot_product_attention(
    query: BlobLike,
    key: BlobLike,
    value: BlobLike,
    attn_mask: BlobLike | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Blob:
    """`softmax(scale * query @ key.T + mask) @ value`, over the last two dimensions. A mask of
    bool says where a query may look, and one of floats is added to the scores.
    """

def rotary_embedding(input: BlobLike, base: float = 10000.0, interleaved: bool = False) -> Blob:
    """Turns pairs of features of `[..., length, width]` by angles that grow with their position. A
    pair is two neighbours if `interleaved`, and otherwise has a feature in each half.
    """

def einsum(equation: str, *operands: BlobLike | Sequence[BlobLike]) -> Blob:
    """The product of the operands, summed over the letters that the result lacks, as in
    `"bij,bjk->bik"`. Integers stay int64.
    """

def conv2d(
    input: BlobLike,
    weight: BlobLike,
    bias: BlobLike | None = None,
    stride: int | tuple[int, int] = 1,
    padding: int | tuple[int, int] = 0,
    dilation: int | tuple[int, int] = 1,
    groups: int = 1,
) -> Blob:
    """Convolves `[batch, channels, height, width]` with `[out, channels / groups, kh, kw]`."""

def conv_transpose2d(
    input: BlobLike,
    weight: BlobLike,
    bias: BlobLike | None = None,
    stride: int | tuple[int, int] = 1,
    padding: int | tuple[int, int] = 0,
    output_padding: int | tuple[int, int] = 0,
    groups: int = 1,
    dilation: int | tuple[int, int] = 1,
) -> Blob:
    """The transpose of `conv2d`, with a weight of `[channels, out / groups, kh, kw]`."""

def max_pool2d(
    input: BlobLike,
    kernel_size: int | tuple[int, int],
    stride: int | tuple[int, int] | None = None,
    padding: int | tuple[int, int] = 0,
    *,
    ceil_mode: bool = False,
) -> Blob:
    """The largest value in each window. The stride is the window's size unless given."""

def avg_pool2d(
    input: BlobLike,
    kernel_size: int | tuple[int, int],
    stride: int | tuple[int, int] | None = None,
    padding: int | tuple[int, int] = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Blob:
    """The mean of each window. The stride is the window's size unless given."""

def global_avg_pool2d(input: BlobLike) -> Blob:
    """The mean of each channel of each image, as `[batch, channels, 1, 1]`."""

def interpolate(
    input: BlobLike,
    size: int | str | Sequence[int | str] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: Literal["nearest", "bilinear", "bicubic"] = "nearest",
    align_corners: bool | None = None,
) -> Blob:
    """Images brought to a `size`, or to their own times `scale_factor`, which must then be whole."""

def batch_norm(
    input: BlobLike,
    running_mean: BlobLike,
    running_var: BlobLike,
    weight: BlobLike,
    bias: BlobLike,
    *,
    momentum: float = 0.1,
    eps: float = 1e-05,
) -> Blob:
    """Normalises each channel by the batch's statistics, and moves the two running states towards
    them. In inference, those states are used instead.
    """

def frozen_batch_norm(
    input: BlobLike,
    running_mean: BlobLike,
    running_var: BlobLike,
    weight: BlobLike,
    bias: BlobLike,
    *,
    eps: float = 1e-05,
) -> Blob:
    """`batch_norm` that is held at its running statistics, in training too."""

def rms_norm(
    input: BlobLike,
    normalized_shape: int | Sequence[int],
    weight: BlobLike | None = None,
    eps: float | None = None,
) -> Blob:
    """Divides by the root of the mean square over the last dimensions, and then scales."""

def layer_norm(
    input: BlobLike,
    normalized_shape: int | Sequence[int],
    weight: BlobLike | None = None,
    bias: BlobLike | None = None,
    eps: float = 1e-05,
) -> Blob:
    """Standardises over the last dimensions, and then scales and shifts."""

def group_norm(
    input: BlobLike,
    num_groups: int,
    weight: BlobLike | None = None,
    bias: BlobLike | None = None,
    eps: float = 1e-05,
) -> Blob:
    """Standardises each group of channels in each sample, and then scales and shifts each channel."""

def local_response_norm(
    input: BlobLike,
    size: int,
    alpha: float = 0.0001,
    beta: float = 0.75,
    k: float = 1.0,
) -> Blob:
    """Divides by a power of the mean square of `size` neighbouring channels."""

def conv1d(
    input: BlobLike,
    weight: BlobLike,
    bias: BlobLike | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Blob:
    """Convolves `[batch, channels, length]` with `[out, channels / groups, kernel]`."""

def conv3d(
    input: BlobLike,
    weight: BlobLike,
    bias: BlobLike | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> Blob:
    """Convolves `[batch, channels, depth, height, width]` with `[out, channels / groups, kd, kh, kw]`."""

def conv_transpose1d(
    input: BlobLike,
    weight: BlobLike,
    bias: BlobLike | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    output_padding: int | Sequence[int] = 0,
    groups: int = 1,
    dilation: int | Sequence[int] = 1,
) -> Blob:
    """The transpose of `conv1d`, with a weight of `[channels, out / groups, kernel]`."""

def conv_transpose3d(
    input: BlobLike,
    weight: BlobLike,
    bias: BlobLike | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    output_padding: int | Sequence[int] = 0,
    groups: int = 1,
    dilation: int | Sequence[int] = 1,
) -> Blob:
    """The transpose of `conv3d`, with a weight of `[channels, out / groups, kd, kh, kw]`."""

def max_pool1d(
    input: BlobLike,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = 0,
    *,
    ceil_mode: bool = False,
) -> Blob:
    """The largest value in each window of a signal. The stride is the window's size unless given."""

def max_pool3d(
    input: BlobLike,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = 0,
    *,
    ceil_mode: bool = False,
) -> Blob:
    """The largest value in each window of a volume. The stride is the window's size unless given."""

def avg_pool1d(
    input: BlobLike,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Blob:
    """The mean of each window of a signal. The stride is the window's size unless given."""

def avg_pool3d(
    input: BlobLike,
    kernel_size: int | Sequence[int],
    stride: int | Sequence[int] | None = None,
    padding: int | Sequence[int] = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Blob:
    """The mean of each window of a volume. The stride is the window's size unless given."""

def resize(
    input: BlobLike,
    dim: int,
    size: int | str,
    mode: Literal["nearest", "linear", "cubic", "area"] = "linear",
    *,
    coordinates: Literal["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"] = "half_pixel",
    scale: float | None = None,
    antialias: bool = False,
    exclude_outside: bool = False,
    rounding: Literal["half_down", "half_up", "down", "up"] = "half_down",
    cubic_coefficient: float = -0.75,
    crop: tuple[float, float] | None = None,
    outside: float = 0.0,
) -> Blob:
    """`input` with `size` entries along one dimension, by the rules of ONNX's `Resize`. `scale` is
    the factor that the size was rounded from. `crop` gives, as fractions, the part that the
    result spans, and entries beyond the input then get the value `outside`.
    """

def adaptive_avg_pool(input: BlobLike, output_size: Sequence[int]) -> Blob:
    """The means of windows that divide each of the last dimensions evenly, to give these sizes."""

def adaptive_max_pool(input: BlobLike, output_size: Sequence[int]) -> Blob:
    """The largest value in each window of `adaptive_avg_pool`."""

def adaptive_avg_pool1d(input: BlobLike, output_size: int | Sequence[int]) -> Blob:
    """`adaptive_avg_pool` over the last dimension."""

def adaptive_avg_pool2d(input: BlobLike, output_size: int | Sequence[int]) -> Blob:
    """`adaptive_avg_pool` over the last two dimensions."""

def adaptive_avg_pool3d(input: BlobLike, output_size: int | Sequence[int]) -> Blob:
    """`adaptive_avg_pool` over the last three dimensions."""

def adaptive_max_pool1d(input: BlobLike, output_size: int | Sequence[int]) -> Blob:
    """`adaptive_max_pool` over the last dimension."""

def adaptive_max_pool2d(input: BlobLike, output_size: int | Sequence[int]) -> Blob:
    """`adaptive_max_pool` over the last two dimensions."""

def adaptive_max_pool3d(input: BlobLike, output_size: int | Sequence[int]) -> Blob:
    """`adaptive_max_pool` over the last three dimensions."""

def sliding_windows(input: BlobLike, dim: int, size: int, step: int = 1) -> Blob:
    """The windows of `size` entries that start every `step` along a dimension, as `Tensor.unfold`."""

def unfold(
    input: BlobLike,
    kernel_size: int | tuple[int, int],
    dilation: int | tuple[int, int] = 1,
    padding: int | tuple[int, int] = 0,
    stride: int | tuple[int, int] = 1,
) -> Blob:
    """What a filter would see at each position of images, as `[batch, channels * kh * kw, positions]`."""

def fold(
    input: BlobLike,
    output_size: tuple[int | str, int | str],
    kernel_size: int | tuple[int, int],
    dilation: int | tuple[int, int] = 1,
    padding: int | tuple[int, int] = 0,
    stride: int | tuple[int, int] = 1,
) -> Blob:
    """Images in which each element is added to the pixel that `unfold` would take it from."""

def reshape(input: BlobLike, shape: Sequence[int | str]) -> Blob:
    """The same elements under other dimensions, one of which may be -1."""

def flatten(input: BlobLike, start_dim: int = 0, end_dim: int = -1) -> Blob:
    """Merges the dimensions from `start_dim` to `end_dim`."""

def squeeze(input: BlobLike, dim: int | None = None) -> Blob:
    """Removes a dimension if its size is one, or else all such."""

def unsqueeze(input: BlobLike, dim: int) -> Blob:
    """Adds a dimension of size one."""

def transpose(input: BlobLike, dim0: int, dim1: int) -> Blob:
    """Swaps two dimensions."""

def permute(input: BlobLike, dims: Sequence[int]) -> Blob:
    """Puts the dimensions in another order."""

def broadcast_to(input: BlobLike, shape: Sequence[int | str]) -> Blob:
    """Repeats along dimensions of size one, and along new leading ones."""

def cat(tensors: Sequence[BlobLike], dim: int = 0) -> Blob:
    """Joins blobs along a dimension."""

def concat(tensors: Sequence[BlobLike], dim: int = 0) -> Blob:
    """Another name for `cat`."""

def stack(tensors: Sequence[BlobLike], dim: int = 0) -> Blob:
    """Joins blobs of one shape along a new dimension."""

def split(
    tensor: BlobLike,
    split_size_or_sections: int | str | Sequence[int | str],
    dim: int = 0,
) -> list[Blob]:
    """Cuts a dimension into pieces of one size, of which the last may be short, or of the sizes given."""

def chunk(input: BlobLike, chunks: int, dim: int = 0) -> list[Blob]:
    """Cuts a dimension into at most this many pieces of one size, of which the last may be short."""

def narrow(input: BlobLike, dim: int, start: int | str, length: int | str) -> Blob:
    """The `length` entries from `start` along a dimension."""

def slice(
    input: BlobLike,
    dim: int = 0,
    start: int | str | None = None,
    end: int | str | None = None,
    step: int = 1,
) -> Blob:
    """`start:end:step` along a dimension, which indexing a blob gives too."""

def pad(
    input: BlobLike,
    pad: Sequence[int | str],
    mode: Literal["constant", "reflect", "replicate", "circular"] = "constant",
    value: float | None = None,
) -> Blob:
    """Adds entries before and after the last dimension, then the last but one, and so on."""

def tril(input: BlobLike, diagonal: int = 0) -> Blob:
    """The matrices in the last two dimensions, with zeros above a diagonal."""

def triu(input: BlobLike, diagonal: int = 0) -> Blob:
    """The matrices in the last two dimensions, with zeros below a diagonal."""

def diagonal(input: BlobLike, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Blob:
    """A diagonal of two dimensions, which are removed, as the new last one."""

def flip(input: BlobLike, dims: int | Sequence[int]) -> Blob:
    """Reverses the entries along some dimensions."""

def roll(
    input: BlobLike,
    shifts: int | Sequence[int],
    dims: int | Sequence[int] | None = None,
) -> Blob:
    """Moves the entries on along some dimensions, or else as one row, and around the end."""

def tile(input: BlobLike, dims: Sequence[int | str]) -> Blob:
    """Copies side by side, so many along each of the last dimensions."""

def repeat_interleave(input: BlobLike, repeats: int | str, dim: int) -> Blob:
    """Each entry along a dimension so many times in a row."""

def cast(input: BlobLike, dtype: DTypeLike) -> Blob:
    """The values as float32, int64 or bool. Fractions are cut off."""

def copy(input: BlobLike, place: str) -> Blob:
    """The blob on another place, such as `"1/cpu:0"`. Its gradient is copied back."""

def stop_gradient(input: BlobLike) -> Blob:
    """The blob, as a constant to differentiation."""

def gather(input: BlobLike, dim: int, index: IndexLike) -> Blob:
    """Picks elements along a dimension, at the positions that `index` gives."""

def embedding(input: IndexLike, weight: BlobLike) -> Blob:
    """The rows of `weight` that `input` names."""

def index(input: BlobLike, indices: Sequence[IndexLike | None]) -> Blob:
    """`input[indices]`, where each of the first dimensions has an array of indices or `None`.
    Here and in the other functions that index, a negative index counts from the end.
    """

def index_select(input: BlobLike, dim: int, index: IndexLike) -> Blob:
    """The entries that `index` names along a dimension, which gives way to the shape of `index`."""

def gather_elements(input: BlobLike, dim: int, index: IndexLike) -> Blob:
    """`gather` with indices that may be negative."""

def gather_nd(input: BlobLike, indices: IndexLike, batch_dims: int = 0) -> Blob:
    """The slices whose first coordinates lie along the last dimension of `indices`. Both share
    their first `batch_dims` dimensions.
    """

def one_hot(input: IndexLike, num_classes: int | str) -> Blob:
    """For each class, a new last dimension with 1 at its position and 0 elsewhere, as int64."""

def scatter(input: BlobLike, dim: int, index: IndexLike, src: IndexLike) -> Blob:
    """`input` with the elements of `src` where `gather` would read them. The last of several wins."""

def scatter_add(input: BlobLike, dim: int, index: IndexLike, src: IndexLike) -> Blob:
    """`scatter` that adds to `input`."""

def scatter_reduce(
    input: BlobLike,
    dim: int,
    index: IndexLike,
    src: IndexLike,
    reduce: Literal["replace", "sum", "prod", "mean", "amax", "amin"],
    *,
    include_self: bool = True,
) -> Blob:
    """`scatter` that combines the values, and with `include_self` the element of `input` too."""

def scatter_nd(
    input: BlobLike,
    indices: IndexLike,
    updates: IndexLike,
    reduce: Literal["replace", "sum", "prod", "mean", "amax", "amin"] = "replace",
) -> Blob:
    """`input` combined with `updates` in the slices that `gather_nd` would read."""

def index_copy(input: BlobLike, dim: int, index: IndexLike, source: IndexLike) -> Blob:
    """`input` with the entries of `source` along a dimension at the positions that `index` gives."""

def index_add(input: BlobLike, dim: int, index: IndexLike, source: IndexLike) -> Blob:
    """`index_copy` that adds to `input`."""

def index_put(
    input: BlobLike,
    indices: Sequence[IndexLike | None],
    values: IndexLike,
    accumulate: bool = False,
) -> Blob:
    """What `input[indices] = values` would make of `input`, or with `accumulate`, `+=`."""

def cross_entropy(
    input: BlobLike,
    target: IndexLike,
    weight: BlobLike | None = None,
    *,
    ignore_index: int | None = -100,
    reduction: Literal["mean", "sum", "none"] = "mean",
    label_smoothing: float = 0.0,
) -> Blob:
    """The cross entropy of logits `[n, classes, ...]` and int64 labels `[n, ...]`. `weight` has a
    factor for each class, and labels that equal `ignore_index` count for nothing.
    """

def mse_loss(
    input: BlobLike,
    target: BlobLike,
    *,
    reduction: Literal["mean", "sum", "none"] = "mean",
) -> Blob:
    """The squared difference."""

def l1_loss(
    input: BlobLike,
    target: BlobLike,
    *,
    reduction: Literal["mean", "sum", "none"] = "mean",
) -> Blob:
    """The absolute difference."""

def huber_loss(
    input: BlobLike,
    target: BlobLike,
    *,
    reduction: Literal["mean", "sum", "none"] = "mean",
    delta: float = 1.0,
) -> Blob:
    """Half the squared difference up to `delta`, and beyond that a line with the same slope."""

def smooth_l1_loss(
    input: BlobLike,
    target: BlobLike,
    *,
    reduction: Literal["mean", "sum", "none"] = "mean",
    beta: float = 1.0,
) -> Blob:
    """`huber_loss` divided by its threshold `beta`."""

def kl_div(
    input: BlobLike,
    target: BlobLike,
    *,
    reduction: Literal["batchmean", "mean", "sum", "none"] = "mean",
    log_target: bool = False,
) -> Blob:
    """`target * (log(target) - input)`, where `input` holds logarithms of probabilities, and with
    `log_target` so does `target`. "batchmean" gives the Kullback-Leibler divergence itself.
    """

def binary_cross_entropy(
    input: BlobLike,
    target: BlobLike,
    weight: BlobLike | None = None,
    *,
    reduction: Literal["mean", "sum", "none"] = "mean",
) -> Blob:
    """The cross entropy between probabilities."""

def binary_cross_entropy_with_logits(
    input: BlobLike,
    target: BlobLike,
    weight: BlobLike | None = None,
    *,
    reduction: Literal["mean", "sum", "none"] = "mean",
    pos_weight: BlobLike | None = None,
) -> Blob:
    """`binary_cross_entropy` of the sigmoid of `input`. `pos_weight` is a factor on positive targets."""

def accuracy(input: BlobLike, target: IndexLike, k: int = 1) -> Blob:
    """The fraction of samples whose label is among their `k` largest logits."""

def all_reduce(tensors: Sequence[BlobLike]) -> list[Blob]:
    """The sum of blobs that lie on several places, on the place of each."""

def reduce_scatter(tensors: Sequence[BlobLike], dim: int = 0) -> list[Blob]:
    """The sum of blobs that lie on several places, cut along a dimension into one piece for each."""

def all_gather(tensors: Sequence[BlobLike], dim: int = 0) -> list[Blob]:
    """Blobs that lie on several places, joined along a dimension on the place of each."""
