site_name: confint
site_description: Standard errors and confidence intervals for any estimator, where 95% means 95%.
theme:
  name: readthedocs
extra_css: [tables.css]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_if_no_docstring: true
            show_overloads: false
            separate_signature: true
            show_signature_annotations: true
            inherited_members: true
            filters: ["!^_"]
nav:
  - Start:
      - index.md
      - choosing.md
      - how-it-works.md
      - coming-from.md
  - Worked examples:
      - Flight delays: examples/flights.md
      - An election poll: examples/poll.md
      - House prices: examples/houses.md
      - Diamonds: examples/diamonds.md
      - Heart disease: examples/heart.md
      - Investment: examples/investment.md
      - Maximum likelihood: examples/efficiency.md
      - A loss in ten lines: examples/tobit.md
  - Estimators:
      - means.md
      - regression.md
      - fixed-effects.md
      - instruments.md
      - your-own.md
  - Uncertainty:
      - options.md
      - dependence.md
      - bootstrap.md
      - simulation.md
      - refusals.md
  - Input:
      - data.md
      - formulas.md
      - large-data.md
      - command-line.md
  - Output:
      - results.md
      - derived.md
      - prediction.md
      - tables-and-plots.md
  - Evidence:
      - coverage.md
      - performance.md
  - API reference:
      - reference/functions.md
      - reference/classes.md
