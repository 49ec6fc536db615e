# The current oneDNN release, from conda-forge:
#
#   conda env create -f environment.yml
#   conda run -n onednn-ops pip install --no-deps .
#
# Keep --no-deps: without it pip adds onednn-cpu-gomp, which writes its older libdnnl over this one.
name: onednn-ops
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.13
  - onednn=*=omp*
  - numpy>=2
  - cffi>=1.17
  - ml_dtypes>=0.5,!=0.7.0
  - threadpoolctl>=3.5
  - pip
  # For the tests.
  - hypothesis
  - pytest
  - pytest-xdist
  - scipy
