schema_version: 1

context:
  version: "0.2.0"
  build_number: 0
  cuda: ${{ cuda_compiler_version != "None" }}
  rocm: ${{ hip_clang_version != "None" }}
  variant: ${{ "cuda" ~ (cuda_compiler_version | version_to_buildstring) if cuda else "rocm" if rocm else "cpu" }}
  # Solvers take the highest number that they can: the newest CUDA that the driver runs, else the
  # CPU, and ROCm only when nothing else is allowed.
  rank: ${{ 0 if rocm else 100 if not cuda else 200 if cuda_compiler_version == "12.9" else 300 }}
  ranked_number: ${{ build_number + rank }}

recipe:
  name: sprat
  version: ${{ version }}

source:
  path: ..

build:
  number: ${{ ranked_number }}
  skip: not linux or (rocm and (cuda or not x86_64))

outputs:
  # Compiles every library once. The packages below only pick their files. Those that inherit from
  # it do not get the recipe's build number, and so repeat it.
  - staging:
      name: sprat-libraries
    requirements:
      build:
        - ${{ compiler('cxx') }}
        - ${{ stdlib('c') }}
        - if: cuda
          then: ${{ compiler('cuda') }}
        - if: rocm
          then:
            - clangxx ${{ hip_clang_version }}.*
            - clang-tools ${{ hip_clang_version }}.*
            - lld ${{ hip_clang_version }}.*
        - cmake >=3.26
        - jq
        - ninja
      host:
        # The stable ABI of the oldest torch serves every later one, on every device.
        - libtorch 2.10.* cpu*
        - if: cuda
          then:
            - cuda-version ${{ cuda_compiler_version }}.*
            - cutlass >=4.3.4,<4.4
      ignore_run_exports:
        by_name: [libtorch, cutlass]
    build:
      script:
        file: build.sh
        env:
          SPRAT_CUDA: ${{ "ON" if cuda else "OFF" }}
          SPRAT_ROCM: ${{ "ON" if rocm else "OFF" }}

  - package:
      name: libsprat
    inherit: sprat-libraries
    build:
      number: ${{ ranked_number }}
      string: ${{ variant }}_h${{ hash }}_${{ ranked_number }}
      files:
        - lib/sprat/libsprat_torch.so
        - lib/sprat/libsprat_cpu.so
        - lib/sprat/libsprat_cuda.so
        - lib/sprat/libsprat_rocm.so
      dynamic_linking:
        overlinking_behavior: error
        missing_dso_allowlist: ["libtorch*.so"]
    requirements:
      # Repeated from the staging output, where conda-smithy does not look.
      build:
        - ${{ compiler('cxx') }}
        - ${{ stdlib('c') }}
        - if: cuda
          then: ${{ compiler('cuda') }}
      run:
        - if: cuda
          then:
            - libtorch >=2.10 cuda*
            - __cuda
        # conda-forge has no torch for ROCm, so that variant uses one from pip or a site module.
        - if: not cuda and not rocm
          then: libtorch >=2.10
      run_constraints:
        - libsprat-sm90a ==${{ version }} ${{ variant }}_*
        - libsprat-sm100a ==${{ version }} ${{ variant }}_*
        - libsprat-sm120a ==${{ version }} ${{ variant }}_*
    tests:
      - package_contents:
          strict: true
          files:
            - etc/conda/test-files/**
            - lib/sprat/libsprat_torch.so
            - lib/sprat/libsprat_cpu.so
            - if: cuda
              then: lib/sprat/libsprat_cuda.so
            - if: rocm
              then: lib/sprat/libsprat_rocm.so
      - files:
          source: [tests/packaging/]
        requirements:
          run:
            - pytest
            - binutils
            - if: cuda
              then: cuda-cuobjdump
            - if: rocm
              then:
                - clang-tools ${{ hip_clang_version }}.*
                - llvm-tools ${{ hip_clang_version }}.*
                - hip-runtime-amd
        script:
          - SPRAT_TEST_LIBRARIES="torch cpu ${{ 'cuda' if cuda else 'rocm' if rocm else '' }}" pytest -q tests/packaging/test_libraries.py
    about:
      summary: The torch binding and the core kernels of sprat
      license: BSD-3-Clause${{ " AND LicenseRef-NVIDIA-End-User-License-Agreement" if cuda else "" }}
      license_file:
        - LICENSE
        - third-party-licenses/pytorch/
        - if: cuda
          then: third-party-licenses/cuda-runtime/

  - package:
      name: libsprat-sm90a
    inherit: sprat-libraries
    build:
      skip: not cuda
      number: ${{ ranked_number }}
      string: ${{ variant }}_h${{ hash }}_${{ ranked_number }}
      files:
        - lib/sprat/libsprat_sm90a.so
      dynamic_linking:
        overlinking_behavior: error
    requirements:
      build:
        - ${{ compiler('cxx') }}
        - ${{ stdlib('c') }}
        - ${{ compiler('cuda') }}
      run:
        - ${{ pin_subpackage("libsprat", exact=True) }}
    tests:
      - package_contents:
          strict: true
          files:
            - etc/conda/test-files/**
            - lib/sprat/libsprat_sm90a.so
      - files:
          source: [tests/packaging/]
        requirements:
          run: [pytest, binutils, cuda-cuobjdump]
        script:
          - SPRAT_TEST_LIBRARIES=sm90a pytest -q tests/packaging/test_libraries.py
    about:
      summary: sprat's kernels for Hopper GPUs
      license: BSD-3-Clause AND LicenseRef-NVIDIA-End-User-License-Agreement
      license_file: [LICENSE, third-party-licenses/cuda-runtime/]

  - package:
      name: libsprat-sm100a
    inherit: sprat-libraries
    build:
      skip: not cuda
      number: ${{ ranked_number }}
      string: ${{ variant }}_h${{ hash }}_${{ ranked_number }}
      files:
        - lib/sprat/libsprat_sm100a.so
      dynamic_linking:
        overlinking_behavior: error
    requirements:
      build:
        - ${{ compiler('cxx') }}
        - ${{ stdlib('c') }}
        - ${{ compiler('cuda') }}
      run:
        - ${{ pin_subpackage("libsprat", exact=True) }}
    tests:
      - package_contents:
          strict: true
          files:
            - etc/conda/test-files/**
            - lib/sprat/libsprat_sm100a.so
      - files:
          source: [tests/packaging/]
        requirements:
          run: [pytest, binutils, cuda-cuobjdump]
        script:
          - SPRAT_TEST_LIBRARIES=sm100a pytest -q tests/packaging/test_libraries.py
    about:
      summary: sprat's block-scaled kernels for Blackwell GPUs of compute capability 10.x
      license: BSD-3-Clause AND LicenseRef-NVIDIA-End-User-License-Agreement
      license_file: [LICENSE, third-party-licenses/cuda-runtime/, third-party-licenses/cutlass/]

  - package:
      name: libsprat-sm120a
    inherit: sprat-libraries
    build:
      skip: not cuda
      number: ${{ ranked_number }}
      string: ${{ variant }}_h${{ hash }}_${{ ranked_number }}
      files:
        - lib/sprat/libsprat_sm120a.so
      dynamic_linking:
        overlinking_behavior: error
    requirements:
      build:
        - ${{ compiler('cxx') }}
        - ${{ stdlib('c') }}
        - ${{ compiler('cuda') }}
      run:
        - ${{ pin_subpackage("libsprat", exact=True) }}
    tests:
      - package_contents:
          strict: true
          files:
            - etc/conda/test-files/**
            - lib/sprat/libsprat_sm120a.so
      - files:
          source: [tests/packaging/]
        requirements:
          run: [pytest, binutils, cuda-cuobjdump]
        script:
          - SPRAT_TEST_LIBRARIES=sm120a pytest -q tests/packaging/test_libraries.py
    about:
      summary: sprat's block-scaled kernels for Blackwell GPUs of compute capability 12.x
      license: BSD-3-Clause AND LicenseRef-NVIDIA-End-User-License-Agreement
      license_file: [LICENSE, third-party-licenses/cuda-runtime/]

  # The same files in every variant. Solvers settle what was asked for first, so only here does the
  # ranking hold; docs/maintaining.md says what goes wrong with a single build.
  - package:
      name: sprat
    build:
      string: ${{ variant }}_pyh${{ hash }}_${{ ranked_number }}
      noarch: python
      script: python -m pip install . --no-deps --no-build-isolation --config-settings=wheel.cmake=false
      python:
        entry_points:
          - sprat = sprat.cli.main:main
    requirements:
      host:
        - python 3.11.*
        - pip
        - scikit-build-core >=0.11
      run:
        - libsprat ==${{ version }} ${{ variant }}_*
        - python >=3.11
        - if: not rocm
          then: pytorch >=2.10
        - transformers >=5.9
        - safetensors >=0.5
        - regex
        - rich
        - tqdm
    tests:
      - package_contents:
          site_packages: [sprat, sprat/startup/sitecustomize.py]
      # Build machines have no GPU, so the CUDA variants would only repeat this, with 10 GB of torch.
      - if: not cuda
        then:
          requirements:
            run: [pytorch]
          script:
            - sprat doctor
            - python -c "from importlib.metadata import entry_points; entry_points(group='vllm.general_plugins')['sprat'].load()"
            - sprat selftest --device cpu

  - package:
      name: sprat-cuda
    build:
      skip: not cuda
      string: ${{ variant }}_h${{ hash }}_${{ ranked_number }}
    requirements:
      run:
        - ${{ pin_subpackage("sprat", exact=True) }}
        - ${{ pin_subpackage("libsprat-sm90a", exact=True) }}
        - ${{ pin_subpackage("libsprat-sm100a", exact=True) }}
        - ${{ pin_subpackage("libsprat-sm120a", exact=True) }}
    tests:
      - package_contents:
          strict: true
    about:
      summary: sprat with all of its CUDA add-ons, for mixed clusters

about:
  homepage: https://github.com/conda-forge/sprat-feedstock
  summary: Fast low-bit and 2:4-sparse linear layers for PyTorch
  license: BSD-3-Clause
  license_file: LICENSE

extra:
  feedstock-name: sprat
  recipe-maintainers:
    - conda-forge/sprat
