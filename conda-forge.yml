conda_build_tool: rattler-build
# With pixi here, the rendered CI would need conda-smithy's own pixi.toml in place of ours.
conda_install_tool: micromamba
conda_forge_output_validation: true
conda_build:
  error_overlinking: true
  pkg_format: "2"
provider:
  linux_aarch64: github_actions
github:
  branch_name: main
  repo_name: sprat-feedstock
  tooling_branch_name: main
