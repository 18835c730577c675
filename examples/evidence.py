"""Give each question a `teacher_prompt` with only the paragraphs that hold its answer, for distill-evidence.yaml.

    python examples/evidence.py questions.csv stories/ evidence.csv

The table has the columns `document`, `question`, `answer` and `paragraphs`. The last has numbers from 1, such as "2 3".
"""

import argparse
import csv
import re
from pathlib import Path


def teacher_prompt(row: dict[str, str], documents: Path) -> str:
    paragraphs = re.split(r"\n\s*\n", (documents / row["document"]).read_text(encoding="utf-8").strip())
    numbers = [int(number) for number in re.findall(r"\d+", row["paragraphs"])]
    if not numbers or not all(1 <= number <= len(paragraphs) for number in numbers):
        raise SystemExit(f"{row['document']} has {len(paragraphs)} paragraphs, and a row names '{row['paragraphs']}'.")
    return "\n\n".join([*(paragraphs[number - 1] for number in numbers), row["question"]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("questions", type=Path)
    parser.add_argument("documents", type=Path)
    parser.add_argument("output", type=Path)
    arguments = parser.parse_args()
    with arguments.questions.open(encoding="utf-8-sig", newline="") as file:
        rows = [row | {"teacher_prompt": teacher_prompt(row, arguments.documents)} for row in csv.DictReader(file)]
    with arguments.output.open("x", encoding="utf-8", newline="") as file:
        table = csv.DictWriter(file, list(rows[0]))
        table.writeheader()
        table.writerows(rows)


if __name__ == "__main__":
    main()
