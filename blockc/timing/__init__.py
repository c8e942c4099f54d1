"""How fast a bundle runs on this machine, and how near that is to what the machine can do."""

from blockc.timing.measuring import bench
from blockc.timing.result import Timing

__all__ = ["Timing", "bench"]
