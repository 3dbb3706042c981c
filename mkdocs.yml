# `make docs` builds the manual into build/site. docs/hooks.py adds the pages that are not in docs/.
site_name: jaxfluid
site_dir: build/site
use_directory_urls: false  # so that the pages also open straight from the disk
hooks: [docs/hooks.py]
exclude_docs: |
  /*.py
  __pycache__/
watch: [README.md, CHANGELOG.md, CONTRIBUTING.md]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Overview: index.md
  - source.md
  - zoo.md
  - fluid.md
  - Building and training:
      - models.md
      - layers.md
      - modules.md
      - detection.md
      - optimizers.md
      - capture.md
      - trainer.md
      - recipes.md
      - finetuning.md
      - accelerators.md
      - scaling.md
      - hosts.md
  - Saving and loading:
      - checkpoints.md
      - export.md
      - onnx.md
      - paddle.md
      - programs.md
      - sequences.md
      - ops.md
  - Retrieval:
      - recommender.md
      - serving.md
      - logs.md
      - tdm.md
      - configs.md
  - Reference:
      - Modules: reference.md
  - The project:
      - benchmarks.md
      - changelog.md
      - architecture.md
      - contributing.md

theme:
  name: material
  font: false  # the site fetches nothing
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]

extra_css: [site.css]

markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      # The anchors that GitHub makes, so that one link serves both.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/reference.py]
            docstring_options: {warn_missing_types: false, returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            line_length: 80
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_if_no_docstring: true
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
