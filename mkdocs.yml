site_name: tempoact
site_description: An actor runtime that serves many stateful, real-time model sessions from few GPUs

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
  - Using:
      - Quick start: quick-start.md
      - Writing a model: models.md
      - The SDK: sdk.md
      - Sessions that last: sessions.md
      - Vectors: vectors.md
      - Video: video.md
      - Recording: recording.md
      - Robots: robots.md
      - Wrapping a policy: wrap.md
      - LeRobot: lerobot.md
      - Fleets: fleets.md
      - C++: cpp.md
      - ROS 2: ros2.md
      - GR00T and openpi bridges: bridges.md
      - The web page: web.md
      - Your own website: embedding.md
      - The wire protocol: protocol.md
  - Running:
      - Configuration: configuration.md
      - Operations and security: operations.md
      - Several models, and upgrades: pools.md
      - Deployment: deployment.md
      - Monitoring: monitoring.md
      - Troubleshooting: troubleshooting.md
      - Limits: limits.md
  - Models:
      - ABot-World: abot-world.md
      - DreamX-World: dreamx-world.md
      - The world models' speed: abot-speed.md
      - The demo world: demo-world.md
      - CUDA Graphs: cuda-graphs.md
  - Measuring:
      - Benchmarks: benchmarks.md
      - Traces: traces.md
      - Logs and the report: logs.md
  - Design:
      - English: design.md
      - 中文: zh/design.md
