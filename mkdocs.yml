site_name: jaxops
strict: true
use_directory_urls: false
theme:
  name: material
  font: false
  features: [content.code.copy]
extra_css: [tables.css]
hooks: [tools/render_math.py]
markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Getting started: index.md
  - Switching: switching.md
  - Porting a model: porting.md
  - Attention: attention.md
  - Recipes for the core operators: core-recipes.md
  - Recipes for language models: recipes.md
  - Fine-tuning a Llama: llama.md
  - Your own operators: own-operators.md
  - API reference: api.md
  - Numerics: numerics.md
  - Transformations and sharding: sharding.md
  - Performance: performance.md
  - Contributing: contributing.md
