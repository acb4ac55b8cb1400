"""Write cases for `teamrunner eval` from programming problems in HumanEval's form.

    python -m benchmarks.quality_cases quality --humaneval HumanEval.jsonl.gz --mbpp mbpp.jsonl

Each set becomes NAME-tune.jsonl, to try changes on, and NAME-report.jsonl, a seeded sample of the
other half, for the figures alone.
"""

import argparse
import gzip
import json
import random
import shutil
from pathlib import Path

GOAL = "Write this Python function. Reply with its code in one block.\n\n```python\n{}\n```"
SECONDS = 20
REPORTED = 30


def read_problems(path: Path) -> list[dict[str, str]]:
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as lines:
        return [json.loads(line) for line in lines if line.strip()]


def write_cases(folder: Path, name: str, problems: list[dict[str, str]]) -> None:
    (folder / name).mkdir(parents=True, exist_ok=True)
    shutil.copy(Path(__file__).with_name("quality_check.py"), folder)
    lines = []
    for number, problem in enumerate(problems):
        (folder / name / f"{number}.json").write_text(json.dumps(problem), encoding="utf-8")
        case = {
            "id": problem["task_id"],
            "goal": GOAL.format(problem["prompt"].strip()),
            "check": f"python3 quality_check.py {name}/{number}.json",
            "timeout": SECONDS,
        }
        lines.append(json.dumps(case) + "\n")
    (folder / f"{name}.jsonl").write_text("".join(lines), encoding="utf-8")


def sample(problems: list[dict[str, str]]) -> list[dict[str, str]]:
    """Take the end of a seeded order, whose first 30 have been tuned on too."""
    order = random.Random(0).sample(range(len(problems)), len(problems))
    return [problems[number] for number in sorted(order[-REPORTED:])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, help="where to write the cases")
    parser.add_argument("--humaneval", type=Path, help="the even-numbered ones are for tuning")
    parser.add_argument("--mbpp", type=Path, help="the first half of the file is for tuning")
    options = parser.parse_args()
    if not (options.humaneval or options.mbpp):
        parser.error("give --humaneval, --mbpp or both")
    if options.humaneval:
        problems = read_problems(options.humaneval)
        write_cases(options.folder, "humaneval-tune", problems[::2])
        write_cases(options.folder, "humaneval-report", sample(problems[1::2]))
    if options.mbpp:
        problems = read_problems(options.mbpp)
        write_cases(options.folder, "mbpp-tune", problems[: len(problems) // 2])
        write_cases(options.folder, "mbpp-report", sample(problems[len(problems) // 2 :]))


if __name__ == "__main__":
    main()
