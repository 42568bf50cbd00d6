site_name: tempoact
site_description: An actor runtime that serves many stateful, real-time model sessions from few GPUs

exclude_docs: |
  *.py
  __pycache__/

theme:
  name: mkdocs
  highlightjs: false # it would come from a CDN

markdown_extensions:
  - toc:
      permalink: "#"

# With --strict, a warning fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Build:
      - Write a model: models.md
      - Call it from Python: clients.md
      - Keep a session: sessions.md
      - Step many rollouts: vectors.md
      - Run a robot: robots.md
      - Connect a robot stack: integrations.md
      - Put it on the web: web.md
  - Operate:
      - Run a server: server.md
      - Monitor and fix: monitoring.md
      - Serve a world model: worlds.md
  - Understand:
      - Results: benchmarks.md
      - Design: design.md
      - 设计: zh/design.md
  - Reference:
      - Python: reference/python.md
      - Configuration: reference/configuration.md
      - Commands: reference/commands.md
      - Errors: reference/errors.md
      - Metrics and status: reference/metrics.md
      - Limits: reference/limits.md
      - The contract of a model: reference/model.md
      - The rules of a server: reference/server.md
      - World models: reference/worlds.md
      - Bridges: reference/bridges.md
      - JavaScript: reference/javascript.md
      - Control loops: reference/control.md
      - C++: reference/cpp.md
      - The wire protocol: reference/protocol.md
      - File formats: reference/formats.md
