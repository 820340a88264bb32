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
      - section: Contributing
        contents:
          - contributing.md
          - section: Internals
            contents:
              - routes.md
              - section: core
                contents: "core/[0-9]*.ipynb"
              - section: model
                contents: "model/[0-9]*.ipynb"
              - section: loss
                contents: "loss/[0-9]*.ipynb"
              - section: batch
                contents: "batch/[0-9]*.ipynb"
              - section: utils
                contents: "utils/[0-9]*.ipynb"
              - section: measure
                contents: "measure/[0-9]*.ipynb"
              - section: batchnorm
                contents: "batchnorm/[0-9]*.ipynb"
              - section: budget
                contents: "budget/[0-9]*.ipynb"
              - section: checkpointing
                contents: [{auto: "checkpointing/[0-9]*.ipynb"}, checkpointing/activations.ipynb]
              - section: diagnose
                contents: [{auto: "diagnose/[0-9]*.ipynb"}, diagnose/memory.ipynb, diagnose/check.ipynb, diagnose/explain.ipynb, diagnose/gradients.ipynb]
              - section: distributed
                contents: "distributed/[0-9]*.ipynb"
              - section: growth
                contents: [{auto: "growth/[0-9]*.ipynb"}, growth/surgery.ipynb]
              - section: hugging_face
                contents: [{auto: "hugging_face/[0-9]*.ipynb"}, hugging_face/learner.ipynb]
              - section: logits
                contents: [{auto: "logits/[0-9]*.ipynb"}, logits/output_layer.ipynb]
              - section: rotation
                contents: [rotation/rotate.ipynb]
              - section: runs
                contents: "runs/[0-9]*.ipynb"
              - section: sequences
                contents: [sequences/unrolling.ipynb, sequences/bptt.ipynb]
              - section: stepping
                contents: [{auto: "stepping/[0-9]*.ipynb"}, stepping/in_backward.ipynb]
              - section: text
                contents: [{auto: "text/[0-9]*.ipynb"}, text/tokens.ipynb]
              - demo.ipynb
              - old_paths.ipynb

metadata-files: [nbdev.yml]
