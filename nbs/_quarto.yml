project:
  type: website

format:
  html:
    theme: cosmo
    toc: true

website:
  search: true
  sidebar:
    style: floating

metadata-files: [nbdev.yml, sidebar.yml]
