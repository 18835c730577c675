# A CUDA node, with remote shards and ring attention. From the checkout:
#   conda env create -f env.yaml && conda activate long-finetune
# torch brings its own CUDA 13, which needs NVIDIA driver 580 or later.
# Only ring_size above 1 needs flash-attn. It compiles against the installed torch, so it comes afterwards:
#   pip install flash-attn --no-build-isolation
name: long-finetune
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  - pip:
      - --constraint constraints/streaming.txt
      - --editable .[streaming,ring,datasets]
variables:
  PET_NPROC_PER_NODE: gpu  # so that a bare `torchrun` uses every GPU
  TORCH_ELASTIC_SHUTDOWN_TIMEOUT: "900"  # so that it waits for the save after SIGTERM
