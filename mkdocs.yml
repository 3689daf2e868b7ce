# `make docs` builds this into build/docs. The build reads the docstrings without importing
# cutegen, and neither it nor the pages need a network.
site_name: cutegen
site_dir: build/docs
strict: true
use_directory_urls: false
exclude_docs: /mkdocs_hooks.py
hooks: [docs/mkdocs_hooks.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false
            docstring_style: google
            docstring_section_style: list
            docstring_options: {returns_multiple_items: false}
            filters: ["!^_", "^__call__$", "!^extra_repr$"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_overloads: false
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - Using cutegen:
      - vllm.md
      - ops.md
      - fusion.md
      - variants.md
      - functions.md
      - models.md
      - checkpoints.md
      - formats.md
      - loading.md
      - targets.md
      - check.md
      - deployment.md
      - generator.md
      - cpp.md
      - dsl.md
      - benchmarks.md
      - migrating.md
  - API reference:
      - reference/ops.md
      - reference/weights.md
      - reference/nn.md
      - reference/generator.md
      - reference/vllm.md
      - reference/settings.md
      - reference/errors.md
  - Internals:
      - architecture.md
      - kernels/attention.md
      - kernels/latent.md
      - kernels/gemm.md
      - kernels/marlin.md
      - kernels/moe.md
      - kernels/quantize.md
      - kernels/indexer.md
      - kernels/fusion.md
      - blackwell.md
      - extending.md
      - glossary.md
      - CONTRIBUTING.md
