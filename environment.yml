# segrepro with Detectron2, which is not on PyPI. From the root of the repository:
#   micromamba create -f environment.yml    (or: conda env create -f environment.yml)
# For a GPU, change the three `cpu*` builds to `cuda*`.
name: segrepro
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - detectron2=0.6=cpu*
  - pytorch=2.10.*=cpu*
  - torchvision=*=cpu*
  - pip
  - pip:
      - -e .[test]
