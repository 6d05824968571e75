// The `sm90a` back end: Hopper alone.
#include "cuda/common/backend.h"
#include "cuda/common/launch.cuh"
#include "cuda/common/recent_plans.h"
#include "cuda/decoders/table.cuh"
#include "cuda/sm90a/plan.h"

namespace sprat::cuda::sm90a {
namespace {

// Never launched. With all the shared memory, it fills a multiprocessor as any real kernel would.
__global__ void stand_in() {}

// The device must be current.
const Machine& machine_facts(int device) {
  static PerDevice<Machine> machines;
  return machines.get(device, [device] {
    allow_shared_bytes<stand_in>(device, kMostSharedBytes);
    Machine machine{device_facts(device), {0, device_facts(device).multiprocessors}};
    for (int size = 2; size <= kMostSplits; ++size) {
      const Launch launch{size, kTiles[0].threads(), kMostSharedBytes, false, size};
      cudaLaunchAttribute attributes[2];
      const cudaLaunchConfig_t config = launch.configure(nullptr, attributes);
      int clusters;
      check(cudaOccupancyMaxActiveClusters(&clusters, stand_in, &config));
      machine.usable_by_cluster_size[size] = clusters * size;
    }
    return machine;
  });
}

Plan plan_for(const Gemm& gemm, int device) {
  return recent_plan(gemm, device, [&] {
    check(cudaSetDevice(device));
    return choose_plan(gemm, machine_facts(device));
  });
}

struct Backend : CommonBackend {
  static std::string probe(int device) {
    require_capability(device, 90);
    return "wgmma and TMA, code for " + capability_name(code_architecture(device)) + "a";
  }

  static void check_support(const SpratWeight& weight, int element, int) {
    check_decodable(weight, element);
  }

  static int64_t workspace_bytes(const SpratProblem& problem, const SpratContext& context) {
    const int64_t input_bytes = input_copy_bytes(problem);
    return input_bytes + handover_bytes(plan_for(Gemm(problem), context.device));
  }

  static void run(const SpratProblem& problem, void* workspace, const SpratContext& context) {
    const Gemm gemm = prepare(problem, workspace, context);
    void* parcels = static_cast<uint8_t*>(workspace) + input_copy_bytes(problem);
    launch_decoder(gemm, plan_for(gemm, context.device), parcels, context);
  }
};

}  // namespace
}  // namespace sprat::cuda::sm90a

SPRAT_EXPORT_BACKEND(sprat::cuda::sm90a::Backend)
