site_name: rankgroups
# `make docs` gathers the pages there, with the files that they link to.
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
plugins: [search]
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - README.md
  - Start here: [docs/getting-started.md, docs/choosing.md]
  - Recipes:
      - docs/installing.md
      - docs/slurm.md
      - docs/kubernetes.md
      - docs/ray.md
      - docs/watching.md
      - docs/communicators.md
      - docs/suspending.md
      - docs/recovering.md
      - docs/relaunching.md
      - docs/between-jobs.md
      - docs/selftest.md
      - docs/mstar.md
      - docs/troubleshooting.md
  - Reference:
      - docs/api.md
      - docs/routing.md
      - docs/settings.md
      - docs/launchers.md
      - docs/files.md
      - docs/compatibility.md
      - CHANGELOG.md
      - docs/design.md
      - docs/benchmarks.md
      - docs/contributing.md
