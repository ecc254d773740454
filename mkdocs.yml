# Zensical builds the site from this file: make docs
site_name: lit_mm
site_description: A PyTorch Lightning DataModule for vision-language training
docs_dir: build/docs  # see manual/site_source.py
use_directory_urls: false
extra_css: [site.css]

theme:
  font: false  # The site asks no other host for anything.
  icon: {logo: material/image-text}
  features: [content.code.copy, navigation.footer, navigation.sections, navigation.tabs, search.highlight, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Dark}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Light}

markdown_extensions:
  - tables
  - pymdownx.highlight: {pygments_lang_class: true}
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}  # GitHub's anchors

nav:
  - Tutorial:
      - Start here: index.md
      - tutorial.md
      - coming-from.md
  - How-to:
      - Data:
          - how-to/detection.md
          - how-to/labelling.md
          - how-to/documents.md
          - how-to/chats.md
          - how-to/video.md
          - how-to/few-shot.md
          - how-to/preferences.md
          - how-to/rewards.md
      - Training:
          - how-to/resume.md
          - how-to/two-stage.md
          - how-to/big-model.md
          - how-to/slurm.md
      - how-to/serve.md
      - Your own code:
          - how-to/own-trainer.md
          - how-to/extend.md
  - Reference:
      - Look up:
          - reference/options.md
          - reference/formats.md
          - reference/commands.md
          - reference/api.md
          - glossary.md
      - Data:
          - datasets.md
          - formats.md
          - tasks.md
          - chats.md
          - boxes.md
          - preferences.md
          - few-shot.md
          - episodes.md
          - cache.md
      - Models:
          - models.md
          - detectors.md
          - families.md
          - verify.md
      - Training:
          - runs.md
          - predict.md
          - review.md
          - compare.md
          - dpo.md
          - memory.md
          - feature-cache.md
          - gpu.md
          - scaling.md
          - trainers.md
      - Limits and figures:
          - limits.md
          - performance.md
      - Inside:
          - extending.md
          - architecture.md
          - stored-formats.md
