site_name: occamnets
site_description: Early exits, cascades and shortcut removal for image classifiers
use_directory_urls: false  # so that site/index.html opens without a server

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorials:
      - train-and-serve.md
      - speed-up.md
      - remove-a-shortcut.md
  - How-to guides:
      - training.md
      - serving.md
      - saving.md
  - Explanation:
      - method.md
      - speed.md
      - results.md
      - architecture.md
  - Reference:
      - api.md
      - cli.md

theme:
  name: material
  font: false  # the site loads nothing from other hosts
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]

markdown_extensions:
  - pycon  # the docstrings' doctests
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_missing_types: false, warn_unknown_params: false}
            docstring_section_style: list
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_labels: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
