"""With `data`, a run packs the user's files itself, one example to a row, and keeps the shards in the cache."""

import math
import shutil
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from finetune import __version__
from finetune.config.data_flags import SPLIT_SEED, read_data_options
from finetune.config.recipe import Recipe
from finetune.data.pack import Settings
from finetune.data.packer import Packer, chat_encoder
from finetune.data.records.documents import files_in
from finetune.data.shards.listing import MANIFEST, VALIDATION, check_present
from finetune.data.tokenizer import rules_fingerprint
from finetune.sampling.tools import Tools
from finetune.support.errors import UserError
from finetune.support.files import read_json
from finetune.support.hashes import content_hash
from finetune.support.store import KeyedStore

if TYPE_CHECKING:  # The first records are checked before torch loads.
    from finetune.models.model import Model


@dataclass(frozen=True)
class Packed:
    """The shards that a run's `data` gave."""

    folder: Path
    manifest: dict[str, Any]

    @property
    def validation(self) -> list[str]:
        return [str(self.folder / VALIDATION)] if self.manifest["validation"] else []


def packer_for(recipe: Recipe) -> Packer:
    template = Path(recipe.chat_template).expanduser() if recipe.chat_template else None
    options = replace(read_data_options(recipe.data_options), chat_template=template)
    if recipe.tools:
        variables = Tools.named(recipe.tools).shown_in(options.chat_template_kwargs or {})
        options = replace(options, chat_template_kwargs=variables)
    packer = Packer(recipe.data, options, recipe.cache_dir, asks=bool(recipe.scorer))
    for path in packer.records.files:
        if not path.is_file():
            raise UserError(f"{path} is not a file, and a run reads its data again to resume. Save it as a file.")
    return packer


def _settings(packer: Packer, recipe: Recipe, model: "Model") -> Settings:
    options = packer.options
    fraction = options.validation_fraction
    are_rollouts = packer.keeping.is_for_rollouts and not options.make_pairs
    if fraction is None and (are_rollouts or recipe.tokenized_mds_validation):
        fraction = 0.0
    # Without --too_long, the run's own check of the model's context gives the better advice.
    context = None
    if options.too_long != "error" and model.context < math.inf:
        context = int(model.context) - (recipe.max_new_tokens if recipe.scorer else 0)
    return Settings(
        max_length=options.max_length or context,
        too_long=options.too_long,
        skip_bad=options.skip_bad,
        validation_fraction=fraction,
        seed=SPLIT_SEED,
        compare_across_prompts=options.compare_across_prompts,
        one_to_a_row=True,
    )


def _is_whole(folder: Path) -> bool:
    try:
        check_present(folder)
        if read_json(folder / MANIFEST)["validation"]:
            check_present(folder / VALIDATION)
    except UserError:
        return False
    return True


def cached_shards(cache: Path, key: list[object], write: Callable[[Path], object]) -> Path:
    """Return the folder of shards that a key names. One process writes it, and any others wait until it is whole."""
    store = KeyedStore(cache / "packed")
    versioned_key = [__version__, *key]
    folder = store.path(versioned_key)
    with store.locked(versioned_key):
        if not _is_whole(folder):
            shutil.rmtree(folder, ignore_errors=True)
            write(folder)
    return folder


def pack_once(recipe: Recipe, model: "Model") -> Packed:
    """Return the shards of the recipe's `data`, which are packed unless the cache has them."""
    packer = packer_for(recipe)
    chat = chat_encoder(packer.options, model.needed_tokenizer(), model.given_template)
    settings = _settings(packer, recipe, model)
    documents = files_in(Path(packer.fields.documents)) if packer.fields.documents else []
    key: list[object] = [
        packer.sources(),
        [(str(path), content_hash(path, packer.cache)) for path in documents],
        repr(replace(packer.options, workers=None)),
        [asdict(settings), packer.asks],
        [rules_fingerprint(chat.tokenizer), chat.given, chat.tokenizer.chat_template],
        chat.tokenizer.special_tokens_map,
    ]
    tokenizer_name = recipe.tokenizer_name or recipe.model_name_or_path
    folder = cached_shards(packer.cache, key, partial(packer.pack, chat, tokenizer_name, settings, overwrite=False))
    return Packed(folder, read_json(folder / MANIFEST))


def inputs_of(manifest: dict[str, Any]) -> list[dict[str, str]]:
    """Return the name and the hash of each file that some shards were packed from. Older shards list none."""
    return [*manifest.get("inputs", ()), *manifest.get("documents", ())]


def refuse_changed_data(packed: Packed, stored: list[dict[str, str]], output_dir: str) -> None:
    """Refuse to go on with other files than those that the run began with. The files may have moved."""
    now = {each["hash"]: each["name"] for each in inputs_of(packed.manifest)}
    before = {each["hash"]: each["name"] for each in stored}
    changed = [name for hashed, name in (now | before).items() if hashed not in now or hashed not in before]
    if changed:
        raise UserError(
            f"The data is not what the run in {output_dir} began with: {changed[0]} is changed, new or gone. "
            "Restore it, or choose a new output_dir."
        )
