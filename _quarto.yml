project:
  type: website
  output-dir: _docs

format:
  html:
    theme: cosmo
    toc: true
    code-overflow: wrap
    html-math-method: mathml
    grid:
      body-width: 950px

website:
  title: winordx
  search: true
  page-navigation: true
  sidebar:
    style: docked
    collapse-level: 1
    contents:
      - index.ipynb
      - section: Tutorials
        contents: 00_tutorials/*.ipynb
      - section: Lessons
        contents:
          - 12_contributions/00_why.ipynb
          - 09_winit/00_how_it_works.ipynb
          - 13_ordshap/00_value_and_order.ipynb
          - 08_engines/00_speed.ipynb
      - section: Figures
        contents: 20_figures/*.ipynb
      - section: Reference
        contents:
          - api.ipynb
          - glossary.ipynb
      - section: Source
        contents:
          - section: Core
            contents: 01_core/*.ipynb
          - section: Calling a model
            contents: 02_calling/*.ipynb
          - section: Results
            contents: 03_results/*.ipynb
          - section: The explainer
            contents: 04_explainer/*.ipynb
          - section: Data sets
            contents: 05_datasets/*.ipynb
          - section: Tables
            contents: 06_tables/*.ipynb
          - section: Models
            contents: 07_models/*.ipynb
          - section: Engines
            contents: 08_engines/*.ipynb
          - section: WinIT
            contents: 09_winit/*.ipynb
          - section: Games
            contents: 10_games/*.ipynb
          - section: Text
            contents: 11_text/*.ipynb
          - section: Contributions
            contents: 12_contributions/*.ipynb
          - section: OrdShap
            contents: 13_ordshap/*.ipynb
          - section: Forecasts
            contents: 14_forecasts/*.ipynb
          - section: Baselines
            contents: 15_baselines/*.ipynb
          - section: Evaluation
            contents: 16_evaluation/*.ipynb
          - section: The report
            contents: 17_report/*.ipynb
          - section: Experiments
            contents: 18_paper/*.ipynb
          - section: Commands
            contents: 19_cli/*.ipynb
