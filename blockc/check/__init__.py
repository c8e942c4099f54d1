"""Evidence that an engine computes its spec, and that the spec describes the user's model."""

from blockc.check.against import Subject, compare
from blockc.check.alternatives import unconfirmed_values
from blockc.check.expectation import Expectation, expect
from blockc.check.verdict import check_engine, check_graph

__all__ = ["Expectation", "Subject", "check_engine", "check_graph", "compare", "expect", "unconfirmed_values"]
