site_name: pyro-pacbnn
site_description: Bayesian neural networks on Pyro, with proven PAC-Bayes risk certificates
theme:
  name: material
  font: false
  features: [content.code.copy]
nav:
  - index.md
  - goals.md
  - gallery.md
  - Study priors and bounds:
      - tutorial-priors.md
      - How to:
          - priors.md
          - training.md
          - comparing.md
          - uncertainty.md
          - gpu.md
      - Reference:
          - bounds.md
          - estimates.md
          - studies.md
          - records.md
          - performance.md
  - Ship a guarantee:
      - tutorial.md
      - How to:
          - claims.md
          - tables.md
          - any-model.md
          - pretrained.md
          - related-rows.md
          - monitoring.md
      - Reference:
          - command-line.md
          - data.md
  - api.md
  - architecture.md
validation:
  anchors: warn
  omitted_files: warn
markdown_extensions:
  - tables
  - pymdownx.superfences
  - toc:
      permalink: true
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            members_order: source
            show_bases: false
            show_if_no_docstring: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
