site_name: raycluster_sdk
site_dir: build/site
strict: true
# So that the built site can be read straight from the disk.
use_directory_urls: false

theme:
  name: material
  # Web fonts would come from another server.
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}
extra_css: [site.css]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - autorefs: {resolve_closest: true}
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: google
            docstring_section_style: list
            filters: public
            members_order: [__all__, source]
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_signature_annotations: true
            signature_crossrefs: true
            show_root_toc_entry: false
            show_source: false
            show_bases: true

nav:
  - Introduction: index.md
  - tutorial.md
  - Guides:
      - images.md
      - operating.md
      - pool.md
      - slurm.md
      - scheduler.md
      - rollouts.md
      - python-env.md
      - hooks-and-jobs.md
      - scaling.md
      - notebooks.md
      - moving-from-ray.md
      - kuberay.md
      - troubleshooting.md
  - Reference:
      - config.md
      - plans.md
      - providers.md
      - ssh.md
      - networks.md
      - files.md
      - run-options.md
      - blocking.md
      - compat.md
      - guarantees.md
      - security.md
      - performance.md
      - Extending: extending.md
      - architecture.md
  - API:
      - raycluster_sdk: reference/core.md
      - blocking: reference/blocking.md
      - events: reference/events.md
      - autoscale: reference/autoscale.md
      - kuberay: reference/kuberay.md
      - compat: reference/compat.md
      - extending: reference/extending.md
      - testing: reference/testing.md
