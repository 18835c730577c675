# `make manual` builds these pages into build/manual. Its sources are links to the files of the checkout, in the same
# layout, so that every link works both here and in a view of the repository.
site_name: long-finetune
docs_dir: build/manual-sources
site_dir: build/manual
strict: true
use_directory_urls: false  # The pages then also work from a folder, with no server.
exclude_docs: __pycache__/
theme:
  name: readthedocs
  highlightjs: false  # It would be fetched from another host.
  navigation_depth: 2
extra_css: [docs/manual.css]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Overview: README.md
  - Tutorial: docs/tutorial.md
  - Train:
      - docs/own-files.md
      - docs/data.md
      - docs/training.md
      - docs/adapters.md
      - docs/traces.md
      - docs/context.md
      - docs/checkpoints.md
      - docs/clusters.md
      - docs/sweeps.md
  - Other objectives:
      - docs/objectives.md
      - docs/preferences.md
      - docs/rewards.md
      - docs/online.md
      - docs/distillation.md
      - docs/selection.md
  - Use the result:
      - docs/evaluation.md
      - docs/generating.md
      - docs/serving.md
  - Write or move a script:
      - docs/python.md
      - docs/learner.md
      - docs/converting.md
      - docs/prolong.md
  - Explanations:
      - docs/sharing.md
      - docs/exactness.md
      - docs/memory.md
      - docs/performance.md
  - Reference:
      - docs/settings.md
      - docs/records.md
      - docs/formats.md
      - docs/models.md
      - docs/kernels.md
      - docs/api.md
      - docs/limits.md
      - docs/troubleshooting.md
      - docs/glossary.md
      - CHANGELOG.md
  - Contribute:
      - CONTRIBUTING.md
      - docs/architecture.md
