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
        contents: [01_accumulate.ipynb, 05_micro_batch.ipynb, 02_tokens.ipynb, 04_accumulate_batchnorm.ipynb, 03_check.ipynb]
      - section: Less memory
        contents: [16_budget.ipynb, 09_memory.ipynb, 17_output_layer.ipynb, 10_checkpointing.ipynb, 07_rotate.ipynb, 11_sequences.ipynb, 12_bptt.ipynb]
      - section: More tools
        contents: [18_hugging_face.ipynb, 06_grow.ipynb, 13_gradients.ipynb, 08_explain.ipynb]
      - section: Guides
        contents: [21_answers.ipynb, real_models.md, your_code.md, moving_over.md, distributed.md, precision.md, resuming.md, compatibility.md]
      - section: The project
        contents:
          - releases.md
          - benchmarks.md
          - 20_demo.ipynb
          - contributing.md
          - section: Internals
            contents:
              - routes.md
              - glossary.md
              - section: plain
                contents: plain/*.ipynb
              - section: batch
                contents: batch/*.ipynb
              - section: loss
                contents: loss/*.ipynb
              - section: model
                contents: model/*.ipynb
              - section: batchnorm
                contents: batchnorm/*.ipynb
              - section: distributed
                contents: distributed/*.ipynb
              - section: window
                contents: window/*.ipynb
              - section: fit
                contents: fit/*.ipynb
              - section: measure
                contents: measure/*.ipynb
              - 14_surgery.ipynb
              - 15_callback.ipynb

metadata-files: [nbdev.yml]
