site_name: pyro-pacbnn
site_description: Bayesian neural networks on Pyro, with proven PAC-Bayes risk certificates
theme:
  name: material
  font: false
  features: [content.code.copy]
nav:
  - index.md
  - tutorial.md
  - gallery.md
  - goals.md
  - claims.md
  - monitoring.md
  - any-model.md
  - related-rows.md
  - tables.md
  - pretrained.md
  - priors.md
  - comparing.md
  - training.md
  - gpu.md
  - bounds.md
  - estimates.md
  - uncertainty.md
  - command-line.md
  - data.md
  - records.md
  - studies.md
  - performance.md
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
