# `make docs` gathers the pages in build/manual, at the paths that they have in the repository.
# So each link works in both places.
site_name: etlmanage
docs_dir: build/manual
site_dir: build/site
use_directory_urls: false
exclude_docs: __pycache__/

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.tabs, search.highlight, toc.integrate]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default}
    - {media: "(prefers-color-scheme: dark)", scheme: slate}

markdown_extensions:
  - toc: {permalink: true}
  - pymdownx.highlight
  - pymdownx.superfences:
      custom_fences: [{name: mermaid, class: mermaid}]

nav:
  - Home: README.md
  - Start:
      - docs/start/first-mirror.md
      - docs/start/first-job.md
      - docs/start/production.md
  - How-to:
      - docs/how-to/copy-a-table.md
      - docs/how-to/lookup-tables.md
      - docs/how-to/full-refresh.md
      - docs/how-to/changing-columns.md
      - docs/how-to/large-table.md
      - docs/how-to/tenants.md
      - docs/how-to/erasure.md
      - docs/how-to/kafka.md
      - docs/how-to/build-on-a-mirror.md
      - docs/how-to/build-on-windows.md
      - docs/how-to/dbt.md
      - docs/how-to/libraries.md
      - docs/how-to/no-transactions.md
      - docs/how-to/airflow.md
      - docs/how-to/testing.md
      - docs/how-to/watermark.md
      - docs/how-to/talend.md
      - examples/README.md
  - Operate:
      - docs/operate/setup.md
      - docs/operate/monitoring.md
      - docs/operate/alerts.md
      - docs/operate/dashboard.md
      - docs/operate/logs.md
      - docs/operate/lineage.md
      - docs/operate/replay.md
      - docs/operate/incidents.md
      - docs/operate/upkeep.md
      - docs/operate/secrets.md
  - Reference:
      - docs/reference/glossary.md
      - docs/reference/jobs.md
      - docs/reference/steps.md
      - docs/reference/sources.md
      - docs/reference/windows.md
      - docs/reference/files.md
      - docs/reference/mirror.md
      - docs/reference/mirror-types.md
      - docs/reference/findings.md
      - docs/reference/rows.md
      - docs/reference/values.md
      - docs/reference/targets.md
      - docs/reference/delta.md
      - docs/reference/other-servers.md
      - docs/reference/api.md
      - docs/reference/cli.md
      - docs/reference/schema.md
      - docs/reference/performance.md
  - Internals:
      - docs/internals/guarantees.md
      - docs/internals/horizon.md
      - docs/internals/architecture.md
      - docs/internals/tests.md
      - docs/internals/chaos.md
  - CHANGELOG.md
