"""How fast a bundle runs on this machine, and how near that is to what the machine can do."""

from blockc.tools.timing.measuring import bench
from blockc.tools.timing.result import Timing

__all__ = ["Timing", "bench"]
