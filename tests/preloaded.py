"""All that a rank would otherwise import or set up anew. The server that forks them runs this once."""

import gc
import importlib.util

gc.disable()
for name in (
    "finetune.training.trainer", "finetune.commands.train", "finetune.cli", "pytest", "torch._dynamo", "parity",
    "transformers.models.llama.modeling_llama", "transformers.integrations", "stand_ins", "families",
):  # fmt: skip
    importlib.import_module(name)
importlib.import_module("finetune.model.shape").shape_of(
    importlib.import_module("finetune.model.config").ModelSpec({"model_type": "llama", "num_hidden_layers": 1}, "")
)
if importlib.util.find_spec("transformers.conversion_mapping"):  # it compiles a thousand patterns on first use
    importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
if not importlib.import_module("torch").version.cuda and importlib.util.find_spec("bitsandbytes"):
    importlib.import_module("peft.tuners.lora.bnb")  # on a GPU it would set CUDA up, which no fork survives
gc.freeze()  # or each full collection in a rank walks, and so copies, all of this
gc.enable()
