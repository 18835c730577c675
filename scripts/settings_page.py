"""Print docs/settings.md, from the schema. `make docs` writes it, and a test keeps it current."""

from finetune.config.files import describe_settings

print("# Settings\n")
print("Each key is a line of a recipe and a flag: `seed: 1` or `--seed 1`. [Training](training.md) explains how they")
print("work together. `make docs` generates this page from the schema in `finetune/config/recipe.py`.")
for section, settings in describe_settings().items():
    print(f"\n## {section}\n\n| Key | Default | Meaning |\n| --- | --- | --- |")
    for key, default, text in settings:
        print(f"| `{key}` | {default} | {text} |")
