"""Evidence that an engine computes its spec, and that the spec describes the user's model."""

from blockc.verify.against import Subject, compare
from blockc.verify.alternatives import unconfirmed_values
from blockc.verify.expectation import Expectation, expect
from blockc.verify.probes import make_probes
from blockc.verify.reference_runner import Reference

__all__ = ["Expectation", "Reference", "Subject", "compare", "expect", "make_probes", "unconfirmed_values"]
