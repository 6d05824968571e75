// The `sm90a` back end: Hopper alone.
#include "cuda/common/backend.h"
#include "cuda/common/launch.cuh"
#include "cuda/common/recent_plans.h"
#include "cuda/decoders/table.cuh"
#include "cuda/sm90a/plan.h"

namespace sprat::cuda::sm90a {
namespace {

// Never launched. With its share of shared memory, it takes the room that a real kernel would.
__global__ void sample_kernel() {}

int ctas_at_once(int cluster_size, int resident, const Device& device, void* stream) {
  const Launch launch{cluster_size, kTiles[0].threads(), shared_bytes_of_cta(resident, device),
                      false, cluster_size};
  cudaLaunchAttribute attributes[2];
  const cudaLaunchConfig_t config = launch.configure(stream, attributes);
  int clusters;
  const cudaError_t status = cudaOccupancyMaxActiveClusters(&clusters, sample_kernel, &config);
  // A green context may have been cut with no regard for clusters.
  if (status == cudaErrorInvalidClusterSize) return 0;
  check(status);
  return at_most(clusters, resident * device.multiprocessors / cluster_size) * cluster_size;
}

const Machine& machine_facts(const Partition& partition, void* stream) {
  static Memo<decltype(partition.key()), Machine> machines;
  return machines.get(partition.key(), [&] {
    allow_shared_bytes<sample_kernel>(kMostSharedBytes);
    Machine machine{partition.device, {0, partition.device.multiprocessors}};
    int device, bus_bits;
    check(cudaGetDevice(&device));
    check(cudaDeviceGetAttribute(&bus_bits, cudaDevAttrGlobalMemoryBusWidth, device));
    machine.memory_stacks = ceil_div(bus_bits, 1024);
    for (int size = 2; size <= kMostSplitK; ++size) {
      machine.usable_by_cluster_size[size] = ctas_at_once(size, 1, partition.device, stream);
      machine.paired_by_cluster_size[size] = ctas_at_once(size, 2, partition.device, stream);
    }
    return machine;
  });
}

Plan plan_for(const Gemm& gemm, int forced, const SpratContext& context) {
  const Partition partition = partition_of(context);
  const auto choose = [&] {
    void* stream = partition.green_context ? context.stream : nullptr;
    return choose_plan(gemm, machine_facts(partition, stream), forced);
  };
  return forced > 0 ? choose() : recent_plan(gemm, partition, choose);
}

struct Backend : CommonBackend {
  static std::string probe(int device) {
    require_family(device, 9);
    return "wgmma and TMA, code for " + capability_name(code_architecture(device)) + "a";
  }

  static int tile_rows(const SpratProblem& problem) { return choose_tile_rows(Gemm(problem)); }

  static int64_t workspace_bytes(const SpratProblem& problem, const SpratContext& context) {
    check_gpu_tokens(problem.m);
    const Gemm gemm(problem);
    const Plan plan = plan_for(gemm, problem.plan, context);
    return input_copy_bytes(problem, plan.token_tiles(gemm)) + fixup_bytes(plan, gemm);
  }

  static void gemm(const SpratProblem& problem, void* workspace, const SpratContext& context) {
    Gemm gemm(problem);
    const Plan plan = plan_for(gemm, problem.plan, context);
    void* partials = prepare_input(problem, plan.token_tiles(gemm), workspace, context, gemm);
    launch_decoder(problem.weight, gemm, plan, partials, context);
  }
};

}  // namespace
}  // namespace sprat::cuda::sm90a

SPRAT_EXPORT_BACKEND(sprat::ForEachExpert<sprat::cuda::sm90a::Backend>)
