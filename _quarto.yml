project:
  type: website
  output-dir: _docs

format:
  html:
    theme: cosmo
    toc: true

website:
  title: winordx
  sidebar:
    style: floating
    contents: auto
