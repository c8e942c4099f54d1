"""What a model costs, what it becomes on a target, and how it fares there."""

from blockc.tools.inspection.views import GraphInspection, Inspection, ModelInspection, inspect

__all__ = ["GraphInspection", "Inspection", "ModelInspection", "inspect"]
