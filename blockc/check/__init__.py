"""Evidence that an engine computes its spec, and that the spec describes the user's model."""

from blockc.check.against import Subject, compare
from blockc.check.alternatives import unconfirmed_values
from blockc.check.verdict import Expectation, check_bundle, expect

__all__ = ["Expectation", "Subject", "check_bundle", "compare", "expect", "unconfirmed_values"]
