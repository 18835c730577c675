"""A table of questions about stories, in the form that TRL trains on."""

import csv
from pathlib import Path
from typing import Any


def trl_records(table: Path, stories: Path) -> list[dict[str, Any]]:
    """Return the chats that `--documents` makes of a table, in TRL's form."""
    records = []
    with table.open(encoding="utf-8", newline="") as file:
        for row in csv.DictReader(file):
            story = (stories / row["document"]).read_text(encoding="utf-8").strip()
            prompt = [{"role": "user", "content": f"{story}\n\n{row['question']}"}]
            records.append({"prompt": prompt, "completion": [{"role": "assistant", "content": row["answer"]}]})
    return records
