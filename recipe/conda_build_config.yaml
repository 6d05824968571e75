# libtorch needs this glibc. conda-forge pairs the values with those of cuda_compiler_version.
c_stdlib_version:  # [linux]
  - "2.28"         # [linux]
  - "2.28"         # [linux and os.environ.get("CF_CUDA_ENABLED", "False") == "True"]

# The major version of the clang that builds for AMD GPUs.
hip_clang_version:
  - None
  - "20"
