"""What a model costs, what it becomes on a target, and how it fares there."""

from blockc.tools.inspection.base import Inspection
from blockc.tools.inspection.graph_views import CheckedGraphInspection, GraphInspection
from blockc.tools.inspection.subjects import inspect
from blockc.tools.inspection.views import ModelInspection

__all__ = ["CheckedGraphInspection", "GraphInspection", "Inspection", "ModelInspection", "inspect"]
