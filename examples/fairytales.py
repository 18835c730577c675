"""Turn a copy of FairytaleQA into a folder of stories, and tables of questions that `finetune train` reads.

    git clone https://github.com/uci-soe/FairytaleQAData
    python examples/fairytales.py FairytaleQAData fairytales

FairytaleQA is by Ying Xu, Dakuo Wang, Mo Yu and others (ACL 2022, arXiv 2203.13947), under the Apache License 2.0.
Its stories are from Project Gutenberg, and education experts wrote its questions and answers.

Each section of a story becomes one paragraph. A table has the columns `document`, `question`, `answer` and
`paragraphs`, which says where the answer is. `short.csv` has the training questions about the shorter stories.
"""

import argparse
import csv
from pathlib import Path

TABLES = {"train": "train.csv", "val": "validation.csv", "test": "test.csv"}
SHORT = 4000  # A short story has at most this many characters.


def read_table(path: Path) -> list[dict[str, str]]:
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def write_table(path: Path, rows: list[dict[str, str]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        table = csv.DictWriter(file, ["document", "question", "answer", "paragraphs"])
        table.writeheader()
        table.writerows(rows)
    print(f"{path}: {len(rows):,} questions about {len({row['document'] for row in rows})} stories")


def on_one_line(text: str) -> str:
    return " ".join(text.split())


def convert_story(source: Path, split: str, name: str, stories: Path) -> list[dict[str, str]]:
    """Write one story, and return its questions with the first answer that each was given."""
    sections = read_table(source / "section-stories" / split / f"{name}-story.csv")
    text = "\n\n".join(on_one_line(section["text"]) for section in sections)
    (stories / f"{name}.txt").write_text(text + "\n", encoding="utf-8")
    return [
        {
            "document": f"{name}.txt",
            "question": on_one_line(row["question"]),
            "answer": on_one_line(row["answer1"]),
            "paragraphs": on_one_line(row["cor_section"].replace(",", " ")),
        }
        for row in read_table(source / "questions" / split / f"{name}-questions.csv")
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=Path, help="a copy of the FairytaleQAData repository")
    parser.add_argument("output", type=Path, help="a new folder")
    arguments = parser.parse_args()
    source = arguments.source / "data-by-train-split"
    if not source.is_dir():
        parser.error(f"{arguments.source} has no folder data-by-train-split. Name a copy of FairytaleQAData.")
    if arguments.output.exists():
        parser.error(f"{arguments.output} exists. Name a new folder.")
    stories = arguments.output / "stories"
    stories.mkdir(parents=True)
    for split, table in TABLES.items():
        files = sorted((source / "questions" / split).glob("*-questions.csv"))
        names = [path.name.removesuffix("-questions.csv") for path in files]
        rows = [row for name in names for row in convert_story(source, split, name, stories)]
        write_table(arguments.output / table, rows)
        if split == "train":
            is_short = {path.name: len(path.read_text(encoding="utf-8")) <= SHORT for path in stories.iterdir()}
            write_table(arguments.output / "short.csv", [row for row in rows if is_short[row["document"]]])


if __name__ == "__main__":
    main()
