schema_version: 1

context:
  version: "0.1.0"
  build_number: 0

recipe:
  name: sprat-split
  version: ${{ version }}

source:
  path: ..

build:
  number: ${{ build_number }}

outputs:
  # Compiles every library once. The packages below only pick their files.
  - staging:
      name: sprat-libraries
    requirements:
      build:
        - ${{ compiler('cxx') }}
        - ${{ stdlib('c') }}
        - if: cuda_compiler_version != "None"
          then: ${{ compiler('cuda') }}
        - cmake >=3.26
        - ninja
      host:
        # The stable ABI of the oldest torch serves every later one, on every device.
        - libtorch 2.10.* cpu*
        - if: cuda_compiler_version != "None"
          then:
            - cuda-version ${{ cuda_compiler_version }}.*
            - cutlass 4.3.*
      ignore_run_exports:
        by_name: [libtorch, cutlass]
    build:
      script:
        file: build.sh
        env:
          SPRAT_CUDA: ${{ "OFF" if cuda_compiler_version == "None" else "ON" }}

  - package:
      name: libsprat
    inherit: sprat-libraries
    build:
      string: ${{ "cpu" if cuda_compiler_version == "None" else "cuda" ~ (cuda_compiler_version | version_to_buildstring) }}_h${{ hash }}_${{ build_number }}
      files:
        - lib/sprat/libsprat_torch.so
        - lib/sprat/libsprat_cpu.so
        - lib/sprat/libsprat_cuda.so
      variant:
        down_prioritize_variant: ${{ 1 if cuda_compiler_version == "None" else 0 }}
      dynamic_linking:
        overlinking_behavior: error
        missing_dso_allowlist: ["libtorch*.so"]
    requirements:
      # Repeated from the staging output, where conda-smithy does not look.
      build:
        - ${{ compiler('cxx') }}
        - ${{ stdlib('c') }}
        - if: cuda_compiler_version != "None"
          then: ${{ compiler('cuda') }}
      run:
        - if: cuda_compiler_version == "None"
          then: libtorch >=2.10
          else:
            - libtorch >=2.10 cuda*
            - __cuda
    tests:
      - package_contents:
          strict: true
          files:
            - lib/sprat/libsprat_torch.so
            - lib/sprat/libsprat_cpu.so
            - if: cuda_compiler_version != "None"
              then: lib/sprat/libsprat_cuda.so

  - package:
      name: libsprat-sm90a
    inherit: sprat-libraries
    build:
      skip: cuda_compiler_version == "None"
      string: cuda${{ cuda_compiler_version | version_to_buildstring }}_h${{ hash }}_${{ build_number }}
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
            - lib/sprat/libsprat_sm90a.so

  - package:
      name: libsprat-sm100a
    inherit: sprat-libraries
    build:
      skip: cuda_compiler_version == "None"
      string: cuda${{ cuda_compiler_version | version_to_buildstring }}_h${{ hash }}_${{ build_number }}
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
            - lib/sprat/libsprat_sm100a.so

  - package:
      name: sprat
    build:
      skip: cuda_compiler_version != "None"
      noarch: python
      script: python -m pip install . --no-deps --no-build-isolation --config-settings=wheel.cmake=false
      python:
        entry_points:
          - sprat = sprat.cli.main:main
    requirements:
      host:
        - python >=3.11
        - pip
        - scikit-build-core >=0.11
      run:
        - python >=3.11
        - libsprat ==${{ version }}
        - pytorch >=2.10
        - transformers >=5.9
        - safetensors >=0.5
        - tqdm
    tests:
      - files:
          source: [tests/, pyproject.toml]
        requirements:
          run: [pytest]
        script:
          - sprat --version
          - pytest tests/conformance --backend=cpu -q -m "not (subprocess or compile or large)"

about:
  summary: Fast low-bit linear layers for PyTorch
  license: BSD-3-Clause
  license_file: LICENSE
