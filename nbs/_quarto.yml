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
      - index.ipynb
      - guarantees.md
      - section: Tutorials
        contents: tutorials/*.ipynb
      - section: The large batch
        contents: [core/accumulate.ipynb, core/micro_batch.ipynb, text/tokens.ipynb, batchnorm/accumulate_batchnorm.ipynb, diagnose/check.ipynb]
      - section: Less memory
        contents: [budget/to_budget.ipynb, diagnose/memory.ipynb, logits/output_layer.ipynb, checkpointing/activations.ipynb, stepping/in_backward.ipynb, distributed/to_sharded.ipynb, rotation/rotate.ipynb, sequences/unrolling.ipynb, sequences/bptt.ipynb]
      - section: More tools
        contents: [runs/long_runs.ipynb, hugging_face/learner.ipynb, growth/grow.ipynb, diagnose/gradients.ipynb, diagnose/explain.ipynb]
      - section: Guides
        contents: [answers.ipynb, real_models.md, your_code.md, moving_over.md, distributed.md, precision.md, resuming.md, compatibility.md]
      - section: The project
        contents:
          - releases.md
          - benchmarks.md
          - demo.ipynb
          - contributing.md
          - section: Internals
            contents:
              - routes.md
              - glossary.md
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
                contents: "checkpointing/[0-9]*.ipynb"
              - section: diagnose
                contents: "diagnose/[0-9]*.ipynb"
              - section: distributed
                contents: "distributed/[0-9]*.ipynb"
              - section: growth
                contents: "growth/[0-9]*.ipynb"
              - section: hugging_face
                contents: "hugging_face/[0-9]*.ipynb"
              - section: logits
                contents: "logits/[0-9]*.ipynb"
              - section: runs
                contents: "runs/[0-9]*.ipynb"
              - section: stepping
                contents: "stepping/[0-9]*.ipynb"
              - section: text
                contents: "text/[0-9]*.ipynb"
              - growth/surgery.ipynb
              - old_paths.ipynb

metadata-files: [nbdev.yml]
