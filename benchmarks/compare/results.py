"""The raw samples, saved as each is taken."""

import json
import statistics
from pathlib import Path
from typing import Any

# A case's `row`, `tasks` and `slots`, the seconds that the sample `took`, and its figures.
Sample = dict[str, Any]


class Results:
    """For each part: its `samples`, the `setting` they were taken in, and whether it is `done`."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.parts: dict[str, dict[str, Any]] = {}
        if path.exists():
            self.parts = json.loads(path.read_text(encoding="utf-8"))

    def save(self) -> None:
        self._path.parent.mkdir(exist_ok=True)
        draft = self._path.with_suffix(".part")
        draft.write_text(json.dumps(self.parts), encoding="utf-8")
        draft.replace(self._path)

    def has(self, *parts: str) -> bool:
        return all(part in self.parts and self.parts[part]["done"] for part in parts)

    def samples(self, part: str, **label: object) -> list[Sample]:
        return [each for each in self.parts[part]["samples"] if label.items() <= each.items()]

    def values(self, part: str, figure: str, **label: object) -> list[Any]:
        return [sample[figure] for sample in self.samples(part, **label)]

    def median(self, part: str, figure: str, **label: object) -> float:
        return statistics.median(self.values(part, figure, **label))

    def sizes(self, part: str, **label: object) -> list[int]:
        return sorted(set(self.values(part, "tasks", **label)))

    def workload(self, part: str, row: str) -> str:
        sample = self.samples(part, row=row)[0]
        return f"W({sample['tasks']}, {sample['slots']})"

    def goal(self, part: str, row: str) -> str:
        return f"T({self.samples(part, row=row)[0]['tasks']})"
