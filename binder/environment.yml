# pip's torch for Linux is a CUDA build of several GB, so the CPU build comes from conda.
# Everything else is installed by postBuild.
channels:
  - conda-forge
dependencies:
  - python=3.11
  - pytorch-cpu=2.13.0
  - pip
