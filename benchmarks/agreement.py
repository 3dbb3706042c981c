"""Checks that jaxfluid and a peer computed the same thing. No time is reported without one."""

import sys
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike


class Disagreement(Exception):
    """The results differ, or say too little to be compared."""


def check_close(what: str, ours: ArrayLike, theirs: ArrayLike, tolerance: float) -> None:
    """No element may differ by more than `tolerance` times the peer's largest."""
    ours, theirs = np.asarray(ours, float), np.asarray(theirs, float)
    if ours.shape != theirs.shape:
        raise Disagreement(f"{what}: our shape is {ours.shape}, the peer's {theirs.shape}")
    if not (np.isfinite(ours).all() and np.isfinite(theirs).all()):
        raise Disagreement(f"{what}: not all values are finite")
    if not theirs.any():
        raise Disagreement(f"{what}: the peer's values are all zero, which shows nothing")
    error = np.abs(ours - theirs).max() / np.abs(theirs).max()
    _judge(error <= tolerance, f"{what}: off by {error:.1e}, where {tolerance:.0e} is allowed")


def check_overlap(
    what: str, ours: Sequence[Sequence[int]], theirs: Sequence[Sequence[int]], least: float
) -> None:
    """On average, a list and its counterpart must have the share `least` of their ids in common."""
    if np.shape(ours) != np.shape(theirs):
        raise Disagreement(f"{what}: our shape is {np.shape(ours)}, the peer's {np.shape(theirs)}")
    share = np.mean([len(set(a) & set(b)) / len(a) for a, b in zip(ours, theirs, strict=True)])
    _judge(share >= least, f"{what}: {share:.1%} in common, where {least:.0%} is needed")


def check_detections(what: str, ours: ArrayLike, theirs: ArrayLike, least: float) -> None:
    """Of the rows of class, score and corners, the share `least` must be on both sides.

    Their order is free, since near-ties fall either way.
    """
    ours, theirs = np.reshape(ours, (-1, 1, 6)), np.reshape(theirs, (1, -1, 6))
    if not theirs.size:
        raise Disagreement(f"{what}: the peer detects nothing, which shows nothing")
    same = (np.abs(ours - theirs) <= [0, 1e-4, 0.1, 0.1, 0.1, 0.1]).all(-1)
    share = min(same.any(0).sum(), same.any(1).sum()) / max(same.shape)
    _judge(share >= least, f"{what}: {share:.1%} in common, where {least:.0%} is needed")


def check_digest(what: str, found: str, expected: str) -> None:
    """The digests of two sets of arrays must be equal."""
    _judge(found == expected, f"{what}: digest {found:.8}, where {expected:.8} is expected")


def _judge(agree: bool, finding: str) -> None:
    if not agree:
        raise Disagreement(finding)
    print(f"  {finding}", file=sys.stderr)
