"""Evidence that an engine computes its spec, and that the spec describes the user's model."""

from blockc.check.against import Subject, compare
from blockc.check.alternatives import unconfirmed_values
from blockc.check.expectation import Expectation, expect
from blockc.check.probes import make_probes
from blockc.check.truth import Reference
from blockc.check.verdict import check_engine, check_graph

__all__ = [
    "Expectation",
    "Reference",
    "Subject",
    "check_engine",
    "check_graph",
    "compare",
    "expect",
    "make_probes",
    "unconfirmed_values",
]
