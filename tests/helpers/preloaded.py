"""All that a rank would otherwise import or set up anew. The server that forks them runs this once."""

import gc
import importlib.util
import sys

import torch

gc.disable()
# On a GPU, importing bitsandbytes sets CUDA up, which no fork survives. PEFT before 0.22 imports it if it can.
hides_bitsandbytes = bool(torch.version.cuda)
if hides_bitsandbytes:
    sys.modules["bitsandbytes"] = None
for name in (
    "finetune.run.trainer", "finetune.cli.train", "finetune.cli", "pytest", "torch._dynamo", "parity",
    "transformers.models.llama.modeling_llama", "transformers.integrations", "stand_ins", "families",
):  # fmt: skip
    importlib.import_module(name)
importlib.import_module("finetune.engine.shape").shape_of(
    importlib.import_module("finetune.models.config").ModelSpec({"model_type": "llama", "num_hidden_layers": 1}, "")
)
if importlib.util.find_spec("transformers.conversion_mapping"):  # it compiles a thousand patterns on first use
    importlib.import_module("transformers.conversion_mapping").get_checkpoint_conversion_mapping("llama")
if hides_bitsandbytes:
    del sys.modules["bitsandbytes"]
elif importlib.util.find_spec("bitsandbytes"):
    importlib.import_module("peft.tuners.lora.bnb")
gc.freeze()  # or each full collection in a rank walks, and so copies, all of this
gc.set_threshold(50_000)  # The collector then runs less often, which saves time.
gc.enable()
