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
  - Start:
      - tutorial.md
      - python-env.md
      - moving-from-ray.md
      - kuberay.md
      - troubleshooting.md
  - Run work:
      - hooks-and-jobs.md
      - training.md
      - serve.md
      - metrics.md
      - notebooks.md
      - scheduler.md
  - Change a running cluster:
      - rollouts.md
      - handover.md
      - images.md
      - scaling.md
      - operating.md
  - Leave it alone:
      - unattended.md
      - attach.md
  - Run somewhere else:
      - pool.md
      - slurm.md
      - extending.md
  - Reference:
      - config.md
      - plans.md
      - files.md
      - providers.md
      - run-options.md
      - ssh.md
      - networks.md
      - blocking.md
      - compat.md
      - guarantees.md
      - security.md
      - performance.md
  - Change the library:
      - contributing.md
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
