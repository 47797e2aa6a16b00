"""Types and helpers that the output heads share.

A head selects one of a fixed number of candidates for a cell. A candidate feature assigns each candidate a small
integer code that depends on the row, such as "this subject had this level twice" or "three units above the linear
prediction". The network scores codes as well as candidates, so one learned pattern, such as "subjects repeat their own
store", applies to every level. A floating-point feature has a single score, which multiplies its value.
"""

from dataclasses import dataclass, field

import numpy as np

from derec_spark.constraints.references import RowBuffer

# The last three codes of a head's first feature mark forbidden candidates. These are offsets from its code count.
CLUSTER_EXCLUDED, EXCLUDED, OUT_OF_BOUNDS = -3, -2, -1
FRACTION_BUCKET_COUNT = 8


@dataclass
class DecodingState:
    """The progress of the active subjects of a block through their sequences."""

    rows: RowBuffer
    position: int
    remaining_counts: np.ndarray
    """The number of rows left for each subject, including the current row."""
    time_steps: np.ndarray
    tied_indices: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    """The rows whose time is already decoded and equals that of the previous row."""


@dataclass(frozen=True)
class HeadSpec:
    """The shape of a head: its number of candidates, and the initial logit of each code of each feature."""

    candidate_count: int
    feature_priors: list[np.ndarray]


def compute_distance_edges(span: float, max_edge_count: int) -> np.ndarray:
    """Return the lower edges of the distance buckets: 0, 1, 2, 3 and then a geometric sequence up to `span`."""
    edge_count = int(min(max_edge_count, 1 + 2 * np.log2(span + 1)))
    return np.union1d([0, 1, 2, 3], np.rint(np.geomspace(1, max(span, 4), max(edge_count, 2))))


def bucketize_fractions(fractions: np.ndarray) -> np.ndarray:
    """Return -log2(`fractions`), rounded and limited to [0, FRACTION_BUCKET_COUNT)."""
    return np.rint(-np.log2(fractions.clip(2.0 ** (1 - FRACTION_BUCKET_COUNT), 1)))
