"""`finetune convert` translates a config of axolotl, LlamaFactory or TRL's command line into a recipe."""

from dataclasses import dataclass
from pathlib import Path

from finetune.cli.flags import check_new_file
from finetune.cli.schema import Parser
from finetune.config.flags import REQUIRED, argument, flag, home_path, switch
from finetune.support.console import command, counted, say
from finetune.support.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Options:
    config: Path = argument("a YAML file of axolotl, LlamaFactory or TRL's command line", read=home_path)
    output: Path = flag("a new file for the recipe", REQUIRED, read=home_path, metavar="FILE")
    overwrite: bool = switch("replace the output")


def main(argv: list[str]) -> None:
    options = Parser("convert", Options, "The recipe's comments say what became of each key.").parse(argv)
    from finetune.config.files import load_recipe, read_yaml
    from finetune.config.foreign.rules import translate
    from finetune.config.foreign.translation import CHANGED
    from finetune.support.files import write_text

    output = options.output
    source = read_yaml(options.config)
    check_new_file(output, options.overwrite, [options.config])
    translation = translate({key.strip().lower().replace("-", "_"): value for key, value in source.items()})
    if "model_name_or_path" not in translation.settings:
        raise UserError(f"{options.config} names no model. Give a config with base_model or model_name_or_path.")
    try:
        load_recipe(**translation.settings)
    except UserError as error:
        raise UserError(f"{options.config} gives no valid recipe. {error}") from None
    write_text(output, translation.as_text())
    changes = translation.notes[CHANGED]
    say(f"Wrote {output}, from a config of {translation.trainer}, with {counted(len(changes), 'change')}.")
    for note in changes:
        say(f"  {note}")
    say(f"Train with: {command('train', '--recipe', output)}")
