site_name: functad
site_description: Function transforms on JAX for structs, ragged lists, huge tables and voxel kernels.
exclude_docs: "*.py"
theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true }
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            extensions: [docs/fence_examples.py]
            heading_level: 3
            show_root_heading: true
            show_source: false
            separate_signature: true
            filters: ["!^_"]
            docstring_options: { warn_missing_types: false }
validation:
  anchors: warn
  omitted_files: warn
nav:
  - index.md
  - Guides:
      - structs.md
      - ragged.md
      - training.md
      - pullbacks.md
      - jacobians.md
      - sparse.md
      - stencils.md
      - particles.md
      - gpu.md
      - loops.md
      - tiled.md
      - pytorch.md
      - sharding.md
  - Reference:
      - cookbook.md
      - coming-from.md
      - api.md
      - limits.md
      - benchmarks.md
      - architecture.md
