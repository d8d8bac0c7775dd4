project:
  type: website
  output-dir: _docs

format:
  html:
    theme: cosmo
    toc: true
    code-overflow: scroll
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
        contents:
          - 90_own_model.ipynb
          - 91_csv_to_report.ipynb
          - 92_icu_mortality.ipynb
          - 93_word_order.ipynb
          - 94_compare.ipynb
          - 95_large_cohort.ipynb
          - 96_which_method.ipynb
      - section: WinIT
        contents:
          - 34_definition.ipynb
          - 39_winit.ipynb
          - 36_window.ipynb
          - 37_episodes.ipynb
          - 38_monitor.ipynb
          - 35_scoring.ipynb
          - 35b_method.ipynb
      - section: OrdShap
        contents:
          - 40_games.ipynb
          - 41_exact.ipynb
          - 42_walks.ipynb
          - 43_regression.ipynb
          - 44_solve.ipynb
          - 45_removal.ipynb
          - 48_ordshap.ipynb
          - 49_text.ipynb
          - 47_order_result.ipynb
          - 46_order_plots.ipynb
      - section: Results
        contents:
          - 83_winit_synthetic.ipynb
          - 84_winit_icu.ipynb
          - 85_beyond.ipynb
          - 82_ordshap_figures.ipynb
          - 81_ordshap_estimators.ipynb
          - 80_speed.ipynb
      - section: Baselines and evaluation
        contents:
          - 50_baseline.ipynb
          - 51_gradients.ipynb
          - 52_occlusion.ipynb
          - 53_fit.ipynb
          - 54_dynamask.ipynb
          - 60_masking.ipynb
          - 61_comparing.ipynb
          - 62_comparison_plot.ipynb
      - section: Data
        contents:
          - 10_dataset.ipynb
          - 11_synthetic.ipynb
          - 12_files.ipynb
          - 13_physionet.ipynb
          - 14_truth.ipynb
          - 15_events.ipynb
          - 16_sentences.ipynb
          - 17_mimic.ipynb
          - 18_columns.ipynb
          - 19_frames.ipynb
          - 19b_spreadsheets.ipynb
      - section: Models and generators
        contents:
          - 20_classifiers.ipynb
          - 21_training.ipynb
          - 22_generators.ipynb
          - 23_transformer.ipynb
      - section: Engines
        contents:
          - 30_rollouts.ipynb
          - 31_cells.ipynb
          - 31b_fused.ipynb
          - 32_resume.ipynb
          - 32b_streamed.ipynb
          - 33_choosing.ipynb
      - section: Foundations
        contents:
          - 00_checks.ipynb
          - 01_series.ipynb
          - 02_outputs.ipynb
          - 03_predictor.ipynb
          - 04_borrowing.ipynb
          - 05_runner.ipynb
          - 06_storage.ipynb
          - 07_plots.ipynb
          - 08_explanation.ipynb
          - 08b_joining.ipynb
          - 09_shards.ipynb
      - section: Reports and runs
        contents:
          - 69_page.ipynb
          - 70_report.ipynb
          - 71_demo.ipynb
          - 71b_table.ipynb
          - 72_results.ipynb
          - 73_stages.ipynb
          - 74_bench.ipynb
          - 74b_memory.ipynb
          - 75_estimators.ipynb
          - 76_tokens.ipynb
          - 77_folds.ipynb
          - 77b_winit_tables.ipynb
          - 77c_beyond_tables.ipynb
          - 78_reproduce.ipynb
          - 79_cli.ipynb
      - 97_api.ipynb
