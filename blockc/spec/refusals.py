"""Reports a broken rule at the place where the user wrote the key."""

from dataclasses import dataclass, replace

from blockc.errors import Problem
from blockc.spec.document import Key, Node, dotted


@dataclass(frozen=True)
class Refuse:
    root: Node
    problems: list[Problem]
    origins: tuple[Key, ...] = ((),)
    """The sections that shape the part being resolved, the most specific last."""

    def __call__(self, key: Key, cause: str, remedy: str) -> None:
        candidates = [(*origin, *key) for origin in reversed(self.origins)]
        key = next((full for full in candidates if self.root.find(full)), candidates[-1])
        problem = Problem(f"`{dotted(key)}`: {cause}", remedy, self.root.locate(key))
        if problem not in self.problems:
            self.problems.append(problem)

    def within(self, *sections: Key) -> "Refuse":
        return replace(self, origins=tuple((*self.origins[0], *section) for section in sections))
