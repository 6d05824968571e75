c_stdlib:
- sysroot
c_stdlib_version:
- '2.28'
channel_sources:
- conda-forge
channel_targets:
- conda-forge main
cuda_compiler:
- cuda-nvcc
cuda_compiler_version:
- '13.0'
cxx_compiler:
- gxx
cxx_compiler_version:
- '14'
docker_image:
- condaforge/linux-anvil-aarch64:alma9
hip_clang_version:
- None
target_platform:
- linux-aarch64
zip_keys:
- - cxx_compiler_version
  - c_stdlib_version
  - cuda_compiler_version
