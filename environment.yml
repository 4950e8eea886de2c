# From the project's root: conda env create -f environment.yml
name: inference-workbench
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - c-compiler
  - cxx-compiler
  - pip
  - pip:
      - --constraint constraints.txt
      - --editable .[audio,llamacpp]
