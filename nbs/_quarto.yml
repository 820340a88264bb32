project:
  type: website

format:
  html:
    theme: cosmo
    toc: true
    code-overflow: wrap
    tbl-colwidths: false
    css: styles.css
    grid:
      body-width: 1000px

website:
  search: true
  sidebar:
    style: floating
    collapse-level: 2
    contents:
      - section: Start
        contents:
          - {href: index.ipynb, text: "Out of memory?"}
          - budget/to_budget.ipynb
          - moving_over.md
          - answers.ipynb
      - section: Guides
        contents:
          - guides/images.ipynb
          - batchnorm/accumulate_batchnorm.ipynb
          - guides/detection_and_clip.ipynb
          - guides/language_models.ipynb
          - guides/text.ipynb
          - guides/sequences.ipynb
          - guides/large_models.ipynb
          - distributed/to_sharded.ipynb
          - runs/long_runs.ipynb
          - growth/grow.ipynb
          - guides/debugging.ipynb
      - section: Reference
        contents:
          - core/micro_batch.ipynb
          - core/accumulate.ipynb
          - guarantees.md
          - your_code.md
          - compatibility.md
          - benchmarks.md
          - releases.md
      # Quarto collapses by depth, so Contributing sits one level down.
      - section: For developers
        contents:
          - section: Contributing
            contents:
              - routes.md
              - contributing.md
              - auto: "core/[0-9]*.ipynb"
              - auto: "model/[0-9]*.ipynb"
              - auto: "loss/[0-9]*.ipynb"
              - auto: "batch/[0-9]*.ipynb"
              - auto: "utils/[0-9]*.ipynb"
              - auto: "measure/[0-9]*.ipynb"
              - auto: "batchnorm/[0-9]*.ipynb"
              - auto: "budget/[0-9]*.ipynb"
              - auto: "checkpointing/[0-9]*.ipynb"
              - auto: "device_check/[0-9]*.ipynb"
              - auto: "diagnose/[0-9]*.ipynb"
              - auto: "distributed/[0-9]*.ipynb"
              - auto: "growth/[0-9]*.ipynb"
              - auto: "hugging_face/[0-9]*.ipynb"
              - auto: "logits/[0-9]*.ipynb"
              - auto: "runs/[0-9]*.ipynb"
              - auto: "stepping/[0-9]*.ipynb"
              - auto: "text/[0-9]*.ipynb"
              - section: Source of the guides' features
                contents:
                  - checkpointing/activations.ipynb
                  - diagnose/memory.ipynb
                  - diagnose/check.ipynb
                  - diagnose/explain.ipynb
                  - diagnose/gradients.ipynb
                  - hugging_face/learner.ipynb
                  - logits/output_layer.ipynb
                  - rotation/rotate.ipynb
                  - sequences/unrolling.ipynb
                  - sequences/bptt.ipynb
                  - stepping/in_backward.ipynb
                  - text/tokens.ipynb
              - demo.ipynb
              - old_paths.ipynb

metadata-files: [nbdev.yml]
