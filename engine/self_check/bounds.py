"""How far a kernel's result may lie from the exact one.

A false alarm would stop a healthy server, and a miscompiled kernel is off by far more than rounding. So the bound is
several times the error that plain torch makes on the same inputs, in the model's dtype and in the cache's format.
"""

from torch import Tensor

DTYPE_MARGIN = 8
FORMAT_MARGIN = 3  # less, since 4 bits are off by a sixth to begin with, and a result of zeros must still fail
FLOOR = 0.005  # fp32 is its own reference, and may have been switched to TF32


def share_of_bound(result: Tensor, exact: Tensor, in_dtype: Tensor, in_format: Tensor | None = None) -> float:
    """The result's error as a share of the bound. Each tensor has a row for each token.

    NaN if a result is not finite, or if the device gave nothing but zeros.
    """
    bound = FLOOR + DTYPE_MARGIN * _error(in_dtype, exact)
    if in_format is not None:
        bound += FORMAT_MARGIN * _error(in_format, exact)
    return _error(result, exact) / bound


def _error(result: Tensor, exact: Tensor) -> float:
    """Of the worst token, relative to its exact length, or to the mean if that is more: an expert may be dead."""
    errors, lengths = (x.flatten(1).norm(dim=1).cpu() for x in (result.float() - exact, exact))
    return float((errors / lengths.maximum(lengths.mean())).max())
